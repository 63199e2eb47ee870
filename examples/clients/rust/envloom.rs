//! A client for `envloom serve` on the standard library alone: HTTP, JSON and safetensors.
//! In a project of your own, `ureq`, `serde_json` and `safetensors` (or candle) do these jobs.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const JSON: &str = "application/json";
const TENSORS: &str = "application/x-safetensors";

/// One connection, kept open between requests.
pub struct Client {
    stream: BufReader<TcpStream>,
    headers: String,
}

impl Client {
    /// `url` is like `http://127.0.0.1:8300`. A token is taken from `ENVLOOM_TOKEN`.
    pub fn connect(url: &str) -> Result<Client> {
        let host = url.strip_prefix("http://").ok_or("the URL must begin with http://")?;
        let host = host.trim_end_matches('/');
        let stream = TcpStream::connect(host)?;
        stream.set_nodelay(true)?;
        let mut headers = format!("Host: {host}\r\nAccept: {TENSORS}\r\n");
        if let Ok(token) = std::env::var("ENVLOOM_TOKEN") {
            headers += &format!("Authorization: Bearer {token}\r\n");
        }
        Ok(Client { stream: BufReader::new(stream), headers })
    }

    /// Makes a batch, and returns its description: `name`, `observation_space` and so on.
    pub fn make(&mut self, spec: &str) -> Result<Json> {
        Json::parse(&self.request("POST", "/v1/envs", JSON, spec.as_bytes())?)
    }

    pub fn reset(&mut self, name: &str, fields: &str) -> Result<Tensors> {
        let path = format!("/v1/envs/{name}/reset?fields={fields}");
        Tensors::parse(self.request("POST", &path, JSON, b"{}")?)
    }

    /// `seq` counts the steps from 1. With it, a step that is sent twice is made once.
    pub fn step(&mut self, name: &str, fields: &str, seq: u64, actions: &[i64]) -> Result<Tensors> {
        let (count, bytes) = (actions.len(), 8 * actions.len());
        let header = format!(
            r#"{{"actions":{{"dtype":"I64","shape":[{count}],"data_offsets":[0,{bytes}]}}}}"#
        );
        let mut body = (header.len() as u64).to_le_bytes().to_vec();
        body.extend(header.bytes());
        body.extend(actions.iter().flat_map(|action| action.to_le_bytes()));
        let path = format!("/v1/envs/{name}/step?fields={fields}&seq={seq}");
        Tensors::parse(self.request("POST", &path, TENSORS, &body)?)
    }

    pub fn close(&mut self, name: &str) -> Result<()> {
        self.request("DELETE", &format!("/v1/envs/{name}"), JSON, b"").map(drop)
    }

    fn request(&mut self, method: &str, path: &str, kind: &str, body: &[u8]) -> Result<Vec<u8>> {
        let (headers, length) = (&self.headers, body.len());
        let head = format!(
            "{method} {path} HTTP/1.1\r\n{headers}Content-Type: {kind}\r\n\
             Content-Length: {length}\r\n\r\n"
        );
        self.stream.get_mut().write_all(&[head.as_bytes(), body].concat())?;

        let mut lines = self.stream.by_ref().lines();
        let status = lines.next().ok_or("the server hung up")??;
        let mut reply = Vec::new();
        for line in lines {
            match line?.to_ascii_lowercase().split_once(':') {
                Some(("content-length", length)) => reply.resize(length.trim().parse()?, 0),
                Some(_) => {}
                None => break,
            }
        }
        self.stream.read_exact(&mut reply)?;
        if !status.starts_with("HTTP/1.1 2") {
            return Err(format!("{status}: {}", String::from_utf8_lossy(&reply)).into());
        }
        Ok(reply)
    }
}

/// A safetensors message: the length of a JSON header, the header, then little-endian data.
pub struct Tensors {
    header: Json,
    data: Vec<u8>,
}

impl Tensors {
    fn parse(mut bytes: Vec<u8>) -> Result<Tensors> {
        let length = u64::from_le_bytes(bytes.get(..8).ok_or("no header")?.try_into()?) as usize;
        let header = Json::parse(bytes.get(8..8 + length).ok_or("the header is cut short")?)?;
        Ok(Tensors { header, data: bytes.split_off(8 + length) })
    }

    pub fn shape(&self, name: &str) -> Result<Vec<usize>> {
        self.header.get(name)?.get("shape")?.numbers()
    }

    /// The values in row-major order, as in `step.read("obs", "F32", f32::from_le_bytes)`.
    pub fn read<T, const N: usize>(
        &self,
        name: &str,
        dtype: &str,
        from_bytes: fn([u8; N]) -> T,
    ) -> Result<Vec<T>> {
        let entry = self.header.get(name)?;
        let actual = entry.get("dtype")?.text()?;
        if actual != dtype {
            return Err(format!("{name} is {actual}, not {dtype}").into());
        }
        let span: Vec<usize> = entry.get("data_offsets")?.numbers()?;
        let bytes = self.data.get(span[0]..span[1]).ok_or("the data is cut short")?;
        bytes.chunks(N).map(|chunk| Ok(from_bytes(chunk.try_into()?))).collect()
    }
}

#[derive(Debug)]
pub enum Json {
    /// A string, or a number, `true`, `false` or `null` as it was written: no digit is lost.
    Text(String),
    List(Vec<Json>),
    Object(BTreeMap<String, Json>),
}

type Chars<'a> = std::iter::Peekable<std::str::Chars<'a>>;

impl Json {
    /// For the server's own JSON, which has no white space between tokens.
    pub fn parse(bytes: &[u8]) -> Result<Json> {
        Json::value(&mut std::str::from_utf8(bytes)?.chars().peekable())
    }

    pub fn get(&self, key: &str) -> Result<&Json> {
        let found = match self {
            Json::Object(members) => members.get(key),
            Json::List(items) => items.get(key.parse::<usize>()?),
            Json::Text(_) => None,
        };
        Ok(found.ok_or_else(|| format!("there is no {key:?}"))?)
    }

    pub fn text(&self) -> Result<&str> {
        match self {
            Json::Text(text) => Ok(text),
            other => Err(format!("expected text or a number, got {other:?}").into()),
        }
    }

    /// A list of numbers. Rust's floats read "Infinity", "-Infinity" and "NaN" by themselves.
    pub fn numbers<T: std::str::FromStr>(&self) -> Result<Vec<T>> {
        let number = |item: &Json| Ok(item.text()?.parse().map_err(|_| "expected a number")?);
        match self {
            Json::List(items) => items.iter().map(number).collect(),
            other => Err(format!("expected a list, got {other:?}").into()),
        }
    }

    fn value(chars: &mut Chars) -> Result<Json> {
        match chars.next().ok_or("the JSON is cut short")? {
            '"' => Json::string(chars).map(Json::Text),
            '[' => {
                let mut items = Vec::new();
                while chars.next_if_eq(&']').is_none() {
                    items.push(Json::value(chars)?);
                    chars.next_if_eq(&',');
                }
                Ok(Json::List(items))
            }
            '{' => {
                let mut members = BTreeMap::new();
                while chars.next_if_eq(&'}').is_none() {
                    let key = Json::value(chars)?.text()?.to_string();
                    chars.next_if_eq(&':');
                    members.insert(key, Json::value(chars)?);
                    chars.next_if_eq(&',');
                }
                Ok(Json::Object(members))
            }
            first => {
                let rest = std::iter::from_fn(|| chars.next_if(|c| !",]}".contains(*c)));
                Ok(Json::Text(std::iter::once(first).chain(rest).collect()))
            }
        }
    }

    fn string(chars: &mut Chars) -> Result<String> {
        let mut units = Vec::new(); // UTF-16, since an escape may be half a character
        loop {
            let plain = match chars.next().ok_or("a string is cut short")? {
                '"' => return Ok(String::from_utf16(&units)?),
                '\\' => match chars.next().ok_or("a string is cut short")? {
                    'u' => {
                        let digits: String = chars.by_ref().take(4).collect();
                        units.push(u16::from_str_radix(&digits, 16)?);
                        continue;
                    }
                    'n' => '\n',
                    't' => '\t',
                    'r' => '\r',
                    'b' => '\x08',
                    'f' => '\x0c',
                    other => other,
                },
                other => other,
            };
            units.extend_from_slice(plain.encode_utf16(&mut [0; 2]));
        }
    }
}
