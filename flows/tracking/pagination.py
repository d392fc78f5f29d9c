"""Pagination of MLflow searches, each of which returns one page and a token."""

from collections.abc import Callable, Iterator
from typing import Any


def iterate_results(search: Callable[..., Any], *arguments: Any, **keywords: Any) -> Iterator[Any]:
    """Yield the results of every page of `search`, a search method of MlflowClient."""
    page_token = None
    while True:
        yield from (page := search(*arguments, **keywords, page_token=page_token))
        if not (page_token := page.token):
            return
