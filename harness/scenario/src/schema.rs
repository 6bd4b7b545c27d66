//! The JSON Schema of a scenario file, for editors.

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

use crate::{Expect, Op, Scenario, Time};

/// The schema, as indented JSON.
pub fn schema() -> String {
    let mut generator = SchemaSettings::draft07().into_generator();
    let expect = generator.subschema_for::<Expect>();
    let latency = generator.subschema_for::<Time>();
    let steps =
        json!({ "type": "array", "minItems": 1, "items": { "$ref": "#/definitions/Step" } });

    let mut ops = Vec::new();
    for (word, description, keys) in Op::schemas(&mut generator) {
        let mut op = keys.to_value();
        op["description"] = description.into();
        op["properties"]["expect"] = json!(expect);
        op["properties"]["max-latency"] = json!(latency);
        op["properties"]["thread"] = json!({ "type": "integer", "minimum": 0 });
        op["properties"]
            .as_object_mut()
            .into_iter()
            .flatten()
            .for_each(|(_, key)| or_matrix(key));
        op["properties"]["op"] = json!({ "const": word, "description": description });
        let mut required = op["required"].as_array().cloned().unwrap_or_default();
        required.push("op".into());
        if Op::WITH_BODY.contains(&word) {
            op["properties"]["steps"] = steps.clone();
            required.push("steps".into());
        }
        op["required"] = required.into();
        ops.push(op);
    }

    let mut root = Scenario::json_schema(&mut generator).to_value();
    root["$schema"] = json!(generator.settings().meta_schema);
    root["title"] = "hsa-stress scenario".into();
    root["required"] = json!(["steps"]);
    root["properties"]["steps"] = steps;
    root["properties"]["matrix"] = json!({
        "description": "Lists of values, one trial for each combination. Use one as \"$name\".",
        "type": "object",
        "additionalProperties": { "type": ["array", "object"], "minItems": 1, "minProperties": 1 }
    });
    root["definitions"] = generator.take_definitions(true).into();
    root["definitions"]["Step"] = json!({ "oneOf": ops });
    format!("{root:#}\n")
}

/// Lets a key take a matrix value in place of its own type.
fn or_matrix(key: &mut Value) {
    let description = key
        .as_object_mut()
        .and_then(|key| key.remove("description"));
    *key = json!({ "anyOf": [key.take(), { "type": "string", "pattern": "^\\$" }] });
    if let Some(description) = description {
        key["description"] = description;
    }
}
