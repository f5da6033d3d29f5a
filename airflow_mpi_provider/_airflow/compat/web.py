"""The API server's user, permissions and database session."""

from airflow_mpi_provider._airflow.compat import VERSION, needed_for

with needed_for("the job pages"):
    from airflow.api_fastapi.app import get_auth_manager
    from airflow.api_fastapi.auth.managers.models.base_user import BaseUser
    from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity, DagDetails
    from airflow.api_fastapi.common.db.common import SessionDep
    from airflow.api_fastapi.core_api.security import GetUserDep
    from airflow.models.dag import DagModel

    _team_name = DagModel.get_team_name if VERSION >= (3, 1) else None

__all__ = ["GetUserDep", "SessionDep", "may_read"]


def may_read(user: BaseUser, dag_id: str) -> bool:
    """Whether the user may read the DAG and its XComs."""
    # An auth manager takes an empty id to mean "any DAG at all".
    if not dag_id:
        return False
    details = DagDetails(id=dag_id)
    if _team_name:
        details = DagDetails(id=dag_id, team_name=_team_name(dag_id))
    return all(
        get_auth_manager().is_authorized_dag(method="GET", access_entity=entity, details=details, user=user)
        for entity in (None, DagAccessEntity.XCOM)
    )
