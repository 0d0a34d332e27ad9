"""Layer shapes as (tokens, outputs, inputs)."""

# Flux.1 at 1024x1024, MOSS-Image, and Wan 14B at 480p and 81 frames. The headline means are over these ten.
SHAPES = {
    "flux.qkv": (4096, 9216, 3072),
    "flux.proj": (4096, 3072, 3072),
    "flux.up": (4096, 12288, 3072),
    "flux.down": (4096, 3072, 12288),
    "flux.lin1": (4608, 21504, 3072),
    "flux.lin2": (4608, 3072, 15360),
    "moss.down": (4352, 3072, 8192),
    "wan.q": (32760, 5120, 5120),
    "wan.up": (32760, 13824, 5120),
    "wan.down": (32760, 5120, 13824),
}
# Other widths and odd token counts, to show that tiles are chosen by rule.
OTHER_SHAPES = {
    "z.qkv": (4173, 11520, 3840),
    "z.down": (4173, 3840, 10240),
    "wan1.3b.up": (20281, 8960, 1536),
    "ltx.q": (6007, 4096, 4096),
    "odd": (2999, 7000, 4800),
}
# Where launching costs as much as computing.
SMALL_SHAPES = {
    "flux.txt": (512, 9216, 3072),
    "sdxl.up": (2048, 10240, 1280),
    "sdxl.q": (2048, 1280, 1280),
    "sdxl.q640": (8192, 640, 640),
    "t5.q": (512, 4096, 4096),
    "small": (512, 1280, 1280),
}
