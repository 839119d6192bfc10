//! transformers does not take every `tokenizer.json` as it is. For some classes it builds the steps around the vocabulary anew.

use serde_json::{Map, Value, json};
use tokenizers::{DecoderWrapper, NormalizerWrapper, PreTokenizerWrapper, Tokenizer};

/// `config` is `tokenizer_config.json`.
pub fn as_transformers_does(tokenizer: &mut Tokenizer, config: &Map<String, Value>) -> tokenizers::Result<()> {
    let class = config.get("tokenizer_class").and_then(Value::as_str).unwrap_or_default();
    let steps = json!([tokenizer.get_pre_tokenizer(), tokenizer.get_decoder()]).to_string();
    if class.trim_end_matches("Fast") != "LlamaTokenizer" || steps.contains("ByteLevel") {
        return Ok(());
    }
    let flag = |name: &str| config.get(name).and_then(Value::as_bool);
    let adds_space = flag("add_prefix_space").unwrap_or(true);
    let scheme = match (adds_space, flag("legacy").unwrap_or(false)) {
        (false, _) => "never",
        (true, true) => "always",
        (true, false) => "first",
    };
    let splitter = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false});
    let decoder = json!({"type": "Sequence", "decoders": [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": usize::from(adds_space), "stop": 0},
    ]});
    tokenizer.with_normalizer(None::<NormalizerWrapper>)?;
    tokenizer.with_pre_tokenizer(Some(serde_json::from_str::<PreTokenizerWrapper>(&splitter.to_string())?));
    tokenizer.with_decoder(Some(serde_json::from_str::<DecoderWrapper>(&decoder.to_string())?));
    Ok(())
}
