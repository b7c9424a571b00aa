"""The application: its middleware, the routes about the server itself, and the list of the others."""

import time
from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from . import encoder_routes, responses, speech_routes, text_routes
from .errors import RequestError
from .gate import Gate, Queue
from .metrics import Metrics
from .models import Model, Models

_IMAGE_ROUTES = "/v1/chat/completions", "/v1/responses", "/tokenize"


def make_app(models: Models, api_key: str | None, capacity: int, cors_origins: Sequence[str]) -> FastAPI:
    app, queue, created = FastAPI(openapi_url=None), Queue(models, capacity), int(time.time())
    metrics = Metrics(models, lambda: queue.taken, capacity)

    encoder_routes.add(app)  # Routes are tried in order, and these have the shortest requests.

    def card(model: Model) -> dict[str, Any]:
        parent = {"parent": model.served.name} if model.adapter else {}
        return {"id": model.name, "object": "model", "created": created, "owned_by": "fused-inference"} | parent

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "ok", "requests": queue.taken, "jobs": models.worker.unfinished})

    @app.get("/metrics")
    def read_metrics() -> Response:  # It waits for the engines' locks, so it runs on a thread.
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": [card(model) for model in models.values()]})

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        return JSONResponse(card(models.named(name)))

    text_routes.add(app)
    responses.add(app)
    speech_routes.add(app)

    takes_images = any(served.generator and served.generator.takes_images for served in models.served)
    media_routes = ["/v1/audio/transcriptions", *(_IMAGE_ROUTES if takes_images else ())]
    routes = {route.path: route.path in media_routes for route in app.routes}  # type: ignore[attr-defined]
    for kind in (RequestError, HTTPException):  # The gate answers any other error.
        app.add_exception_handler(kind, _error)
    app.add_middleware(Gate, queue=queue, metrics=metrics, api_key=api_key, routes=routes)
    if cors_origins:  # Outside the gate: a browser's preflight request has no key, and must see the gate's refusals.
        app.add_middleware(CORSMiddleware, allow_origins=cors_origins, allow_methods=["*"], allow_headers=["*"])
    return app


async def _error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = RequestError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    return RequestError.of(error).response()
