"""``import-darknet``: darknet's weights as a checkpoint."""

from collections.abc import Mapping
from pathlib import Path

from mmdet.registry import MODELS
from mmengine.config import Config
from mmengine.registry import init_default_scope

from ..checkpoints.files import write_checkpoint
from ..config import StepSpec, build_step_config, load_config
from ..config.expansion import build_student_config, select_step_values
from ..models.darknet_weights import load_darknet_weights
from ..utils.errors import InputError, wrap_config_errors


def import_darknet(
    config: str | Path | Config,
    weights: str | Path,
    out: str | Path,
    cfg_options: Mapping | None = None,
) -> Path:
    """Write the checkpoint ``out`` from a ``.weights`` file.

    Args:
        config: It defines the network, and its scenario names the classes in
            darknet's order.
        weights: The file, of the network or its backbone. The latter is for
            ``model.backbone.init_cfg``, with ``prefix='backbone.'``.
        out: The ``.pth`` file to write.
        cfg_options: Changes to the config, as for ``--cfg-options``.
    """
    cfg = load_config(config, cfg_options)
    if 'continual' not in cfg:
        raise InputError(f'{config} has no `continual` dict.')
    if Path(out).suffix != '.pth':
        raise InputError(f'The file to write, {out}, must end in .pth.')
    cfg_dict = cfg.to_dict()
    spec = StepSpec.from_config(cfg_dict['continual'])
    model_cfg = select_step_values(cfg_dict['model'], spec.step)
    # The plain detector, which predicts without the training wrapper.
    model_cfg = build_student_config(model_cfg, spec)
    cfg = Config(dict(build_step_config(cfg_dict, spec), model=model_cfg))
    init_default_scope(cfg.get('default_scope', 'mmdet'))
    with wrap_config_errors():
        model = MODELS.build(cfg.model)
    if load_darknet_weights(model, Path(weights).expanduser()):
        write_checkpoint(
            Path(out), model.state_dict(), spec.classes, cfg.pretty_text
        )
    else:
        backbone = model.backbone.state_dict(prefix='backbone.')
        write_checkpoint(Path(out), backbone)
    return Path(out)
