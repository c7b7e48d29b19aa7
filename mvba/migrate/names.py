"""Names that earlier releases had, by which a message can lead to today's."""

RENAMED_ARCHITECTURES = {"mvba": "fast"}
RENAMED_CONFIGS = {"slot_attention": "fast_without_priors"}
RENAMED_KEYS = {
    "experimental.attention": "model.attention",
    "experimental.retries": "postprocess.restarts",
}
