"""Making safe the saves that a script makes between two guarded calls. Those of other models are left alone."""

import functools
import weakref
from typing import Any

import torch

from safetrain.adapt.loop import Loop
from safetrain.conventions.names import SAVE_FUNCTION
from safetrain.patching import Lifetime, Patches
from safetrain.run.session import Session
from safetrain.state import health

_UNSAFE_SAVE = "_safetrain_unsafe_save"
_SESSIONS = "_safetrain_sessions"


def make_safe(session: Session, loop: Loop) -> None:
    _wrap_save_function(loop)
    if not session.host.guards_all_saves and (session.host.resumes or loop.trainer is not None):
        _wrap_torch_save(session)


def _wrap_save_function(loop: Loop) -> None:
    """Wrap the function through which icefall's scripts write `epoch-N.pt`. Its arguments show whose model it saves."""
    namespace = loop.namespace
    save = namespace.get(SAVE_FUNCTION)
    if save is None or hasattr(save, _UNSAFE_SAVE):
        return

    @functools.wraps(save)
    def save_safely(*args: Any, **kwargs: Any) -> Any:
        sessions = map(Session.guarding, (*args, *kwargs.values()))
        session = next(filter(None, sessions), None)
        if session is None:
            return save(*args, **kwargs)
        if session.resumer.before_epoch_save is not None:
            session.resumer.before_epoch_save()
        with Patches(Lifetime.CALL) as patches:
            session.saves.install(patches, namespace)
            if session.saves.holds_checkpoints:
                return None
            return save(*args, **kwargs)

    setattr(save_safely, _UNSAFE_SAVE, save)
    Patches(Lifetime.PROCESS).put(namespace, SAVE_FUNCTION, save_safely)


def _wrap_torch_save(session: Session) -> None:
    """Wrap `torch.save` for scripts that save in any other way. The weights in a save show whose model it holds."""
    save = torch.save
    if not hasattr(save, _SESSIONS):
        sessions = weakref.WeakSet[Session]()

        @functools.wraps(save)
        def save_safely(obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
            for each in list(sessions):
                if not each.saves.is_concerned(f):
                    continue
                model = each.model()
                if model is not None and _has_weights(obj, model):
                    each.saves.save(save, obj, f, args, kwargs)
                    return
            save(obj, f, *args, **kwargs)

        setattr(save_safely, _SESSIONS, sessions)
        Patches(Lifetime.PROCESS).set(torch, "save", save_safely)
    getattr(torch.save, _SESSIONS).add(session)


def _has_weights(saved: object, model: torch.nn.Module) -> bool:
    """Return whether `saved` holds the model's largest trained parameter.

    It compares values, since a script may save copies on the CPU or in another precision.
    """
    own = max(model.parameters(), key=lambda each: (each.requires_grad, each.numel())).detach()
    saved = saved.state_dict() if isinstance(saved, torch.nn.Module) else saved
    alike = (tensor for _, tensor in health.float_tensors(saved) if tensor.shape == own.shape)
    return any(torch.allclose(tensor, own.to(tensor), rtol=0, atol=0, equal_nan=True) for tensor in alike)
