"""The text that ``export`` prints."""

from collections.abc import Mapping

_SOURCES = {
    'images': 'of your images',
    'test set': 'of the test images',
    'generated': 'generated images',
}


def format_export(result: Mapping) -> str:
    """Describe the file and its check, from the result of ``export``."""
    check = result['check']
    lines = [
        f'Wrote {result["file"]} ({result["size"] / 1e6:.1f} MB, opset '
        f'{result["opset"]}, {len(result["classes"])} classes).',
        f'Compared with PyTorch on {check["image_count"]} '
        f'{_SOURCES[check["source"]]}:',
        f'  raw outputs: relative error up to {check["max_raw_error"]:.1e}',
        f'  detections: {check["detection_count"]}',
    ]
    if check['detection_count']:
        lines[-1] += (
            f', with {check["unmatched_count"]} unmatched; boxes within '
            f'{check["max_box_error"]:.1e} pixels, scores within '
            f'{check["max_score_error"]:.1e}'
        )
    if check['crop_count'] is not None:
        lines.append(f'  crops through the verifier: {check["crop_count"]}')
    return '\n'.join(lines)
