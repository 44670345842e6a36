"""The routes that load balancers and container engines probe."""

import asyncio

from fastapi import APIRouter

from hostler_common.errors import Unavailable


def health_routes(stopping: asyncio.Event) -> APIRouter:
    routes = APIRouter(tags=["health"])

    @routes.get("/ping")
    async def ping() -> dict[str, str]:
        """The process is alive."""
        return {"status": "healthy"}

    @routes.get("/ready")
    async def ready() -> dict[str, str]:
        """It is taking requests."""
        if stopping.is_set():
            raise Unavailable("the master is stopping")
        return {"status": "ready"}

    return routes
