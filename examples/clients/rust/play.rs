//! Plays 200 steps of four CartPoles, and prints "env return" for each episode that ends.
//!
//!     envloom serve &
//!     rustc --edition 2021 -O examples/clients/rust/play.rs && ./play http://127.0.0.1:8300

mod envloom;

const FIELDS: &str = "obs,episode_over,episode_return";

fn main() -> envloom::Result<()> {
    let url = std::env::args().nth(1).unwrap_or("http://127.0.0.1:8300".into());
    let mut client = envloom::Client::connect(&url)?;
    let batch = client.make(r#"{"id": "CartPole-v1", "num_envs": 4, "seed": 0}"#)?;
    let name = batch.get("name")?.text()?;

    let mut step = client.reset(name, FIELDS)?;
    for seq in 1..=200 {
        // Push toward the side to which the pole leans.
        let obs = step.read("obs", "F32", f32::from_le_bytes)?;
        let rows = obs.chunks(step.shape("obs")?[1]);
        let actions: Vec<i64> = rows.map(|row| i64::from(row[2] > 0.0)).collect();
        step = client.step(name, FIELDS, seq, &actions)?;

        let over = step.read("episode_over", "U8", u8::from_le_bytes)?;
        let returns = step.read("episode_return", "F64", f64::from_le_bytes)?;
        for env in (0..over.len()).filter(|&env| over[env] == 1) {
            println!("{env} {}", returns[env]);
        }
    }
    client.close(name)
}
