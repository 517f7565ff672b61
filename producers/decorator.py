"""A range as a decorator, of a function, a coroutine, a generator or an async generator."""

import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any

from gputrail._native import GeneratorRange, Range


def decorate(template: Range, function: Any) -> Any:
    if isinstance(function, staticmethod | classmethod):
        return type(function)(decorate(template, function.__func__))
    named = template._named(getattr(function, "__qualname__", type(function).__qualname__))
    if inspect.iscoroutinefunction(function):
        wrap = _coroutine
    elif inspect.isgeneratorfunction(function):
        wrap = _generator
    elif inspect.isasyncgenfunction(function):
        wrap = _async_generator
    else:
        wrap = _function
    return functools.wraps(function)(wrap(named, function))


def _function(named: Range, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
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
                try:
                    generator.close()
                finally:
                    run.finish(None)
                raise
            except BaseException as thrown:
                advance, argument = generator.throw, thrown

    return call


def _async_generator(named: Range, function: Callable[..., Any]) -> Callable[..., Any]:
    async def call(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        generator = function(*args, **kwargs)
        run = GeneratorRange(named)
        advance, argument = generator.asend, None
        while True:
            run.resume()
            try:
                produced = [await advance(argument)]
            except StopAsyncIteration:
                run.finish(None)
                return
            except BaseException as error:
                run.finish(error)
                raise
            run.suspend()
            try:
                advance, argument = generator.asend, (yield produced.pop())
            except GeneratorExit:
                try:
                    await generator.aclose()
                finally:
                    run.finish(None)
                raise
            except BaseException as thrown:
                advance, argument = generator.athrow, thrown

    return call
