"""Train the VQ-VAE in stock fp16 and then guarded, and save the reconstructions side by side."""

import shlex
import sys
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from example_projects import common
from example_projects.vqvae.train import STEPS, evaluate, train

MARGIN, HEADER = 10, 50


def side_by_side(columns):
    """One column for each `(title, caption, images)`. NaN is drawn grey."""
    rows, _, height, width = columns[0][2].shape
    sheet = Image.new("RGB", (MARGIN + len(columns) * (width + MARGIN), HEADER + rows * (height + MARGIN)), "white")
    draw = ImageDraw.Draw(sheet)
    for column, (title, caption, images) in enumerate(columns):
        left = MARGIN + column * (width + MARGIN)
        draw.text((left, 7), title, "black", ImageFont.load_default(18))
        draw.text((left, 31), caption, "dimgrey", ImageFont.load_default(12))
        for row, image in enumerate(images):
            top = HEADER + row * (height + MARGIN)
            pixels = ((image.nan_to_num().clamp(-1, 1) + 1) * 127.5).byte().permute(1, 2, 0)
            sheet.paste(Image.fromarray(pixels.numpy()), (left, top))
            if image.isnan().all():
                draw.text((left + width / 2, top + height / 2), "NaN", "white", ImageFont.load_default(32), "mm")
    return sheet


def main(argv=None):
    options = common.command_line(__doc__, name="demo", steps=STEPS, precisions=()).parse_args(argv)
    columns = [("Originals", "photos by danielbuechele and vultilion, CC BY 2.0", common.photos())]
    outcomes = []
    for label, precision in [("Stock fp16", "16-mixed"), ("Guarded", "guarded16")]:
        title = f'{label}: precision="{precision}"'
        print(f"\n=== {title} ===", flush=True)
        trainer = train(precision=precision, **vars(options))
        reconstructions, outcome = evaluate(trainer.lightning_module)
        columns.append((title, outcome, reconstructions))
        outcomes.append(f"{label:<10}  {outcome}, {common.skipped_updates(trainer)} of {options.steps} updates skipped")

    output = options.output.resolve()
    side_by_side(columns).save(output / "reconstructions.png")
    print("\n=== Outcome ===", *outcomes, sep="\n")
    print(f"\nThe reconstructions are in {output / 'reconstructions.png'}")
    print("To see both runs in TensorBoard:")
    print(" ", shlex.join([sys.executable, "-m", "tensorboard.main", "--logdir", str(output)]))


if __name__ == "__main__":
    main()
