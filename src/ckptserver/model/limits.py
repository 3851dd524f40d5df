"""The bounds that the format and the protocol fix. docs/reference/limits.md explains each."""

MAX_SIZE = (1 << 63) - 1
MAX_MESSAGE_BYTES = 1 << 20
# Small, so that a peer who has proved nothing yet can hold little memory.
MAX_GREETING_BYTES = 16 << 10
# So that it fits a greeting beside the longest name of a job.
MAX_TOKEN_BYTES = 12 << 10
MAX_OWNER_BYTES = 255
MAX_NAME_BYTES = 1024
MAX_LABEL_BYTES = 1024
MAX_KEY_BYTES = 256
KEYS_REMEMBERED = 16
MAX_PINS = 32
MAX_PIN_BYTES = 64
MAX_META_BYTES = 64 << 10
MAX_PLATFORM_BYTES = 4 << 10
# Linux's PATH_MAX less the NUL, and its NAME_MAX.
MAX_PATH_BYTES = 4095
MAX_COMPONENT_BYTES = 255
MAX_PATH_DEPTH = 256
MAX_READ_RANGES = 1024
MAX_PARTS = 65536
MAX_PENDING_STEPS = 1000
MAX_PROBE_BLOCKS = 64
# Zeros take no disk, so nothing else would bound the time and the manifest that they cost.
MAX_ZERO_BYTES = 4 << 40
MAX_ZERO_RUN = 64 << 30
# So that an owner's first few plain checkpoints count toward the quota to the byte.
FREE_OVERHEAD = 512 << 10
