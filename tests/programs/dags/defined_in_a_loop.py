"""One `def` and one `class` statement run several times."""

from airflow.sdk import DAG, task

METRICS, HEADS = {}, []
for k in (1, 3):

    def top_k(ranks, k=k):
        return sum(rank <= k for rank in ranks)

    class Head:
        outputs = k

    METRICS[f"top_{k}"] = top_k
    HEADS.append(Head)


@task.kinetic
def train():
    scores = {name: metric([1, 2, 5]) for name, metric in METRICS.items()}
    return [scores, [head.outputs for head in HEADS], top_k([3])]


with DAG("defined_in_a_loop"):
    train()
