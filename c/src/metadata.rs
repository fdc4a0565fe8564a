//! `OrtModelMetadata`: what a model's file says of itself.

use std::collections::BTreeMap;
use std::ffi::c_char;

use crate::boundary::{New, Out, release, slot};
use crate::memory::Heap;
use crate::session::Session;
use crate::status::Result;
use crate::table::Api;

const CUSTOM: &str = "custom.";

type Text = *mut c_char;

/// A copy, which does not keep the model's weights alive.
struct Metadata(BTreeMap<String, String>);

impl Metadata {
    fn text(&self, key: &str, heap: Heap, out: Out<Text>) -> Result {
        out.set(heap.text(self.0.get(key).map_or("", String::as_str))?)
    }

    fn look_up(&self, heap: Heap, key: &str, out: Out<Text>) -> Result {
        let found = self.0.get(&format!("{CUSTOM}{key}"));
        out.set(found.map_or(Ok(std::ptr::null_mut()), |text| heap.text(text))?)
    }

    fn keys(&self, heap: Heap, out: Out<*mut Text>, count: Out<i64>) -> Result {
        let keys = self.0.keys().filter_map(|key| key.strip_prefix(CUSTOM));
        let keys = keys.map(|key| heap.text(key)).collect::<Result<Vec<_>>>()?;
        count.set(keys.len() as i64)?;
        out.set(heap.array(keys)?)
    }
}

pub fn fill(api: &mut Api) {
    api.SessionGetModelMetadata = slot(|session: &Session, out: New<Metadata>| {
        let entries = session.model.metadata().map(|(key, text)| (key.to_owned(), text.to_owned()));
        out.give(Metadata(entries.collect()))
    });
    api.ReleaseModelMetadata = release::<Metadata>();

    macro_rules! text {
        ($key:literal) => {
            slot(|metadata: &Metadata, heap, out| metadata.text($key, heap, out))
        };
    }
    api.ModelMetadataGetDescription = text!("description");
    api.ModelMetadataGetDomain = text!("domain");
    api.ModelMetadataGetGraphDescription = text!("graph_description");
    api.ModelMetadataGetGraphName = text!("graph_name");
    api.ModelMetadataGetProducerName = text!("producer_name");
    api.ModelMetadataGetVersion = slot(|metadata: &Metadata, out: Out<i64>| {
        out.set(metadata.0.get("version").and_then(|digits| digits.parse().ok()).unwrap_or(0))
    });
    api.ModelMetadataLookupCustomMetadataMap = slot(Metadata::look_up);
    api.ModelMetadataGetCustomMetadataMapKeys = slot(Metadata::keys);
}
