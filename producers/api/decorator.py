"""Wraps a function, a coroutine, a generator or an async generator in a range."""

import functools
import inspect
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import Any

from gputrail.producers.warning import warn_once
from gputrail.schemas.native import GeneratorRange, Range, is_compiling


def decorate(template: Range, function: Any) -> Any:
    if isinstance(function, staticmethod | classmethod):
        return type(function)(decorate(template, function.__func__))
    if isinstance(function, property) and function.fget is not None:
        return function.getter(decorate(template, function.fget))
    name = getattr(function, "__qualname__", type(function).__qualname__)
    if isinstance(function, type) or not callable(function):
        warn_once(
            "decorator", f"{name} is not a function, so it is not timed; decorate its methods."
        )
        return function

    named = template._named(name)
    if inspect.iscoroutinefunction(function):
        wrap = _coroutine
    elif inspect.isgeneratorfunction(function):
        wrap = _generator
    elif inspect.isasyncgenfunction(function):
        wrap = _async_generator
    else:
        wrap = _function
        if _runs_later(inspect.unwrap(function)):
            warn_once(
                "decorator order",
                f"the range on {name} may time only the call that creates its generator or "
                "coroutine. Put @gputrail.range below its other decorators.",
            )
    wrapper = wrap(named, function)
    # torch.compile keeps its graphs, their limit and the shapes seen by code object and its name.
    wrapper.__code__ = wrapper.__code__.replace(co_name=f"timed_{name}")
    functools.update_wrapper(wrapper, function)
    for method in ("cache_clear", "cache_info", "cache_parameters"):  # of functools.cache
        if hasattr(function, method):
            setattr(wrapper, method, getattr(function, method))
    return wrapper


def _runs_later(function: Any) -> bool:
    kinds = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
    return any(is_kind(function) for is_kind in kinds)


def _function(named: Range, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return function(*args, **kwargs)
        with named:
            return function(*args, **kwargs)

    return call


def _coroutine(named: Range, function: Callable[..., Any]) -> Callable[..., Any]:
    async def call(*args: Any, **kwargs: Any) -> Any:
        # A copy for each call: thousands may be in flight, and an exit searches the open entries.
        with named._named(None):
            return await function(*args, **kwargs)

    return call


def _generator(named: Range, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        generator = function(*args, **kwargs)
        del args, kwargs  # or they would live as long as the generator does
        if is_compiling():
            return (yield from generator)
        run = GeneratorRange(named)
        advance, argument = generator.send, None
        while True:
            run.resume()
            try:
                produced = [advance(argument)]
            except StopIteration as end:
                run.finish(None)
                return end.value
            except BaseException as error:
                run.finish(error)
                raise
            run.suspend()
            try:
                # Popped, so that we do not keep a batch alive after its consumer has let go of it.
                advance, argument = generator.send, (yield produced.pop())
            except GeneratorExit:
                run.resume_to_close()
                try:
                    generator.close()
                    raise
                finally:
                    run.finish(sys.exception())
            except BaseException as thrown:
                advance, argument = generator.throw, thrown

    return call


def _first_step(generator: AsyncGenerator[Any, Any]) -> Awaitable[Any]:
    """Start the generator unseen by the event loop, which would race our wrapper to close it."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
    try:
        return generator.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)


def _async_generator(named: Range, function: Callable[..., Any]) -> Callable[..., Any]:
    async def call(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        generator = function(*args, **kwargs)
        del args, kwargs  # or they would live as long as the generator does
        run = GeneratorRange(named)
        pending = _first_step(generator)
        while True:
            run.resume()
            try:
                produced = [await pending]
            except StopAsyncIteration:
                run.finish(None)
                return
            except BaseException as error:
                run.finish(error)
                raise
            run.suspend()
            try:
                pending = generator.asend((yield produced.pop()))
            except GeneratorExit:
                run.resume_to_close()
                try:
                    await generator.aclose()
                    raise
                finally:
                    run.finish(sys.exception())
            except BaseException as thrown:
                pending = generator.athrow(thrown)

    return call
