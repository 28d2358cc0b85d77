from pytest_reeval import model_harness
from pytest_reeval.spec.gateways import DEFAULT_GATEWAYS


def route_to(model, gateway):
    (route,) = model_harness(model, gateway=gateway).routes(DEFAULT_GATEWAYS)
    return route
