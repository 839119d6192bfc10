//! The experiment's JSON Schema, generated from its types.

use std::sync::LazyLock;

use schemars::Schema;
use schemars::generate::SchemaSettings;
use schemars::transform::{RecursiveTransform, Transform};
use serde_json::{Map, Value, json};

use super::Experiment;

/// Describes a whole, merged experiment, with every part inline.
pub static MERGED: LazyLock<Value> = LazyLock::new(|| {
    let settings = SchemaSettings::draft2020_12().with(|settings| settings.inline_subschemas = true);
    let settings = settings.with_transform(RecursiveTransform(drop_null));
    settings.into_generator().into_root_schema_for::<Experiment>().to_value()
});

/// TOML has no null: an optional key is left out.
fn drop_null(schema: &mut Schema) {
    if let Some(Value::Array(types)) = schema.get_mut("type") {
        types.retain(|name| name != "null");
        if let [only] = &types[..] {
            let only = only.clone();
            schema.insert("type".into(), only);
        }
    }
    if let Some(Value::Array(forms)) = schema.get_mut("anyOf") {
        forms.retain(|form| form["type"] != "null");
    }
    // A table's defaults are on its keys.
    if schema.get("default").is_some_and(|default| default.is_null() || default.is_object()) {
        schema.remove("default");
    }
    schema.remove("format");
}

/// Describes one file. It may be a layer of a larger whole, so no key is required.
pub fn file_schema() -> Value {
    let mut schema = Schema::try_from(MERGED.clone()).expect("a generated schema");
    let mut loosen = RecursiveTransform(|schema: &mut Schema| {
        schema.remove("required");
        if let Some(variants) = schema.remove("oneOf") {
            schema.insert("anyOf".into(), variants);
        }
    });
    loosen.transform(&mut schema);
    let mut schema = schema.to_value();

    let texts = |description: &str| json!({"description": description, "anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]});
    schema["properties"]["unset"] = texts("Dotted keys to remove from earlier layers.");
    let reference = |name: &String| (name.clone(), json!({"$ref": format!("#/properties/{name}")}));
    let mut profile: Map<_, _> =
        schema["properties"].as_object().into_iter().flat_map(Map::keys).map(reference).collect();
    let memory = "The GPU memory that the profile is for, in decimal GB. `runner plan --profile` plans for this much.";
    profile.insert("min_vram_gb".into(), json!({"description": memory, "type": "number", "minimum": 0}));
    schema["properties"]["extends"] = texts("Files whose settings come before this file's.");
    schema["properties"]["profiles"] = json!({
        "description": "Settings for particular hardware, by name. `--profile` picks one. Otherwise the GPU's memory does, and with no GPU it is `cpu`.",
        "type": "object",
        "additionalProperties": {"type": "object", "properties": profile, "additionalProperties": false},
    });
    schema
}
