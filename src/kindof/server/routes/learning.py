"""Routes that start and monitor a training job, and select the served model."""

from typing import Annotated

from fastapi import APIRouter, Body, Query
from pydantic import BaseModel, Field

from kindof.server.job_manager import TrainingJobManager
from kindof.server.model_registry import ModelRegistry
from kindof.server.training_job import AliasedModel, JobProgress, JobReport, PlannedClass


class ModelVersion(AliasedModel):
    number: int = Field(description="0 for the model that the server was started with.")
    name: str
    directory: Annotated[str, Field(alias="folder")]
    served: bool


class LearningStatus(BaseModel):
    plan: list[PlannedClass] = Field(description="The classes that a job would learn from the review.")
    progress: JobProgress
    models: list[ModelVersion]
    report: JobReport | None = Field(description="The comparison of the served model with the original.")


def create_router(job_manager: TrainingJobManager, registry: ModelRegistry) -> APIRouter:
    router = APIRouter(prefix="/learn", tags=["Learn"])

    @router.get("")
    def get_status() -> LearningStatus:
        """Return the classes to learn, the job's progress and the available models."""
        progress = job_manager.progress  # read first, so that a finished job's model is listed
        served = registry.served.number
        plan = job_manager.build_plan()
        models = [
            ModelVersion(number=key, name=registry.get_name(key), directory=str(path), served=key == served)
            for key, path in registry.list_directories().items()
        ]
        report = job_manager.read_report(served)
        return LearningStatus(plan=plan, progress=progress, models=models, report=report)

    @router.post("", status_code=202)
    def start_job(
        max_loss: Annotated[float | None, Query(ge=0, le=100, description="As `learn --max-loss`.")] = None,
    ) -> LearningStatus:
        """Learn the review in a subprocess, and then serve the new model."""
        job_manager.start_job(max_loss)
        return get_status()

    @router.post("/stop")
    def stop_job() -> LearningStatus:
        """Stop the job, and keep the served model, unless the new one is already written."""
        job_manager.stop_job()
        return get_status()

    @router.post("/serve")
    def switch_model(number: Annotated[int, Body(embed=True)]) -> LearningStatus:
        """Serve the model `number`, without dropping any request."""
        registry.switch_model(number)
        return get_status()

    return router
