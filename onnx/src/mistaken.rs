//! Files that are often taken for ONNX models or their data.

/// What a file is, if it is of a kind that gets mistaken for a model or for its data.
pub fn mistaken_kind(start: &[u8]) -> Option<&'static str> {
    Some(match start {
        [] => "empty",
        _ if start.starts_with(b"version https://git-lfs") => {
            "a Git LFS pointer (`git lfs pull` fetches the file itself)"
        }
        [b'P', b'K', 3, 4, ..] => {
            "a zip archive, such as a PyTorch checkpoint (`torch.onnx.export` converts those)"
        }
        [0x80, 2..=5, ..] => {
            "a pickle, such as a PyTorch checkpoint (`torch.onnx.export` converts those)"
        }
        [b'G', b'G', b'U', b'F', ..] => "a GGUF file",
        [_, _, _, _, b'O', b'R', b'T', b'M', ..] => "in ONNX Runtime's own .ort format",
        [_, _, _, _, b'T', b'F', b'L', b'3', ..] => "a TensorFlow Lite model",
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => "a safetensors file, which holds only weights",
        [b'<', ..] => "a web page",
        _ => return None,
    })
}
