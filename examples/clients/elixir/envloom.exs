defmodule Envloom do
  @moduledoc """
  A client for `envloom serve` on Elixir and OTP alone. A token is taken from `ENVLOOM_TOKEN`.

  In a project of your own, Req, Jason and Safetensors do these jobs, and give Nx tensors.
  """

  @doc "Makes a batch from its JSON, and returns its description, with its address under `:url`."
  def make(url, spec) do
    {:ok, _} = Application.ensure_all_started(:inets)
    batch = request(:post, "#{url}/v1/envs", spec) |> Envloom.JSON.decode()
    Map.put(batch, :url, "#{url}/v1/envs/#{URI.encode(batch["name"], &URI.char_unreserved?/1)}")
  end

  @doc "A step, as a map from each field's name to its nested lists."
  def reset(batch, fields) do
    request(:post, "#{batch.url}/reset?fields=#{fields}", "{}") |> tensors()
  end

  @doc "`seq` counts the steps from 1. With it, a step that is sent twice is made once."
  def step(batch, fields, seq, actions) do
    body = ~s({"actions": [#{Enum.join(actions, ",")}], "seq": #{seq}})
    request(:post, "#{batch.url}/step?fields=#{fields}", body) |> tensors()
  end

  def close(batch), do: request(:delete, batch.url, "")

  defp request(method, url, body) do
    token = System.get_env("ENVLOOM_TOKEN", "")

    headers = [
      {~c"accept", ~c"application/x-safetensors"},
      {~c"authorization", ~c"Bearer #{token}"}
    ]

    request = {to_charlist(url), headers, ~c"application/json", body}

    case :httpc.request(method, request, [], body_format: :binary, socket_opts: [nodelay: true]) do
      {:ok, {{_, status, _}, _, reply}} when status in 200..299 -> reply
      {:ok, {{_, status, _}, _, reply}} -> raise "#{status}: #{reply}"
      {:error, reason} -> raise "no answer from #{url}: #{inspect(reason)}"
    end
  end

  # Safetensors is the length of a JSON header, the header, then little-endian data. Infos and
  # text come in the header's metadata, as JSON. What is too long for it is empty there, and comes
  # as a tensor of bytes.
  defp tensors(<<length::little-64, header::binary-size(length), data::binary>>) do
    {texts, entries} = header |> Envloom.JSON.decode() |> Map.pop("__metadata__", %{})
    bytes = fn %{"data_offsets" => [from, to]} -> binary_part(data, from, to - from) end

    others =
      Map.new(texts, fn
        {name, ""} -> {name, Envloom.JSON.decode(bytes.(entries[name]))}
        {name, text} -> {name, Envloom.JSON.decode(text)}
      end)

    for {name, entry} <- Map.drop(entries, Map.keys(texts)), into: others do
      flat = values(entry["dtype"], bytes.(entry))
      {name, entry["shape"] |> tl() |> List.foldr(flat, &Enum.chunk_every(&2, &1))}
    end
  end

  defp values(<<kind, bits::binary>>, data) do
    bits = String.to_integer(bits)

    case kind do
      ?U -> for <<value::little-size(bits) <- data>>, do: value
      ?I -> for <<value::little-signed-size(bits) <- data>>, do: value
      ?F -> for <<raw::little-size(bits) <- data>>, do: float(<<raw::size(bits)>>, bits)
    end
  end

  # The BEAM has no infinite floats, so these are atoms, as in Nx.
  defp float(raw, bits) do
    exponent = %{16 => 5, 32 => 8, 64 => 11}[bits]
    fraction = bits - 1 - exponent

    case raw do
      <<value::float-size(bits)>> -> value
      <<0::1, _::size(exponent), 0::size(fraction)>> -> :infinity
      <<1::1, _::size(exponent), 0::size(fraction)>> -> :neg_infinity
      _ -> :nan
    end
  end
end

defmodule Envloom.JSON do
  @moduledoc "Reads the server's JSON, which has no white space between tokens."

  def decode(text), do: text |> value() |> elem(0)

  defp value("true" <> rest), do: {true, rest}
  defp value("false" <> rest), do: {false, rest}
  defp value("null" <> rest), do: {nil, rest}
  defp value("\"" <> rest), do: string(rest, <<>>)
  defp value("[" <> rest), do: list(rest, [])
  defp value("{" <> rest), do: object(rest, %{})

  defp value(text) do
    case Integer.parse(text) do
      {_, <<next, _::binary>>} when next in ~c".eE" -> Float.parse(text)
      integer -> integer
    end
  end

  defp list("]" <> rest, items), do: {Enum.reverse(items), rest}
  defp list("," <> rest, items), do: list(rest, items)

  defp list(text, items) do
    {item, rest} = value(text)
    list(rest, [item | items])
  end

  defp object("}" <> rest, members), do: {members, rest}
  defp object("," <> rest, members), do: object(rest, members)

  defp object(text, members) do
    {key, ":" <> rest} = value(text)
    {item, rest} = value(rest)
    object(rest, Map.put(members, key, item))
  end

  # Gathered as UTF-16, since an escape may be half a character.
  defp string("\"" <> rest, units), do: {:unicode.characters_to_binary(units, :utf16), rest}

  defp string(<<"\\u", hex::binary-4, rest::binary>>, units),
    do: string(rest, <<units::binary, String.to_integer(hex, 16)::16>>)

  defp string(<<?\\, letter, rest::binary>>, units) do
    plain = Map.get(%{?n => ?\n, ?t => ?\t, ?r => ?\r, ?b => ?\b, ?f => ?\f}, letter, letter)
    string(rest, <<units::binary, plain::utf16>>)
  end

  defp string(<<char::utf8, rest::binary>>, units),
    do: string(rest, <<units::binary, char::utf16>>)
end
