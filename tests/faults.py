"""Fault injection into commands that run in subprocesses."""

import multiprocessing
import os
import resource
import signal
import sys
from pathlib import Path

import torch

from mmdet_cl.apis import demonstration
from mmdet_cl.cli import main

# Forking from a server imports torch once, and inherits no threads.
_CONTEXT = multiprocessing.get_context('forkserver')
_CONTEXT.set_forkserver_preload(
    ['mmdet_cl.apis.addition', 'mmdet_cl.apis.demonstration', 'torch._dynamo']
)


def _shorten_demo():
    original_write, original_load = (
        demonstration.write_boards,
        demonstration.load_config,
    )
    short_schedule = {
        'train_cfg.max_epochs': 2,
        'default_hooks.checkpoint.interval': 1,
    }
    demonstration.METHODS = ('auto',)
    demonstration.write_boards = lambda *x, **_: original_write(*x, (8, 8), 4)
    demonstration.load_config = lambda path, options: original_load(
        path, options | short_schedule
    )


def _run_child(args, log, fault, count):
    os.setsid()
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    _shorten_demo()
    saved_names = []

    def inject_fault(event, details):
        if event != 'os.rename' or not os.path.isfile(details[0]):
            return
        saved_names.append(Path(details[1]).name)
        if fault == 'kill' and len(saved_names) == count:
            os.truncate(details[0], os.path.getsize(details[0]) // 2)
            os.kill(os.getpid(), signal.SIGKILL)
        if saved_names[-1] != 'last_checkpoint':
            return
        if fault == 'disk':  # the size limit allows logs but no checkpoint
            resource.setrlimit(resource.RLIMIT_FSIZE, (2**18, 2**18))
        if fault == 'ctrl-c':
            os.killpg(0, signal.SIGINT)
        if fault == 'pause':
            os.kill(os.getpid(), signal.SIGSTOP)

    sys.addaudithook(inject_fault)
    sys.exit(main(args))


def start_command(args, log, fault=None, count=0):
    """Start ``mmdet-cl args``, with its standard error in ``log``.

    Args:
        fault: ``'kill'`` halfway through writing its ``count``-th file. Or
            at its first checkpoint, ``'disk'``, ``'ctrl-c'`` or ``'pause'``.
    """
    process = _CONTEXT.Process(
        target=_run_child, args=(list(map(str, args)), log, fault, count)
    )
    process.start()
    return process


def run_command(*args, **kwargs):
    process = start_command(*args, **kwargs)
    process.join(300)
    return process
