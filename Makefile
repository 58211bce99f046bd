PYTHON ?= python3
PORT ?= 8080
SEED ?= 1
SCALE ?= 1
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed
PRODUCTION := $(VENV)/production
PRODUCTION_PINS := tests/cluster/production/constraints.txt
PYTHONS := 3.11 3.13
AIRFLOWS := 3.1 3.2 3.4 newest
# AIRFLOW=3.1, or another of these, takes the place of the pins.
PINS_ := -c constraints.txt
PINS_3.1 := -c constraints-airflow-3.1.txt
PINS_3.2 := -c constraints-airflow-3.2.txt
PINS_3.4 := --override constraints-airflow-3.4.txt
PINS_newest := --upgrade
# The environments of tests/cluster/test_versions.py. Each has the packages of its day.
export KINETIC_TEST_VERSIONS ?= .venv-versions
VERSIONS := lowest mwaa-3.2.1 mwaa-3.3.1
MWAA_PYTHON ?= $(or $(TESTBED_HOME),/var/tmp/kinetic-testbed)/python3.12/bin/python3
# Ten days after Airflow 3.1.1, when Google's provider could be had beside google-cloud-storage 3.
PACKAGES_lowest := -e '.[gke,keras,s3]' --resolution lowest-direct --exclude-newer 2025-11-06T23:59:59Z
PACKAGES_mwaa-3.2.1 := -e '.[s3]' -c constraints-mwaa-3.2.1.txt --exclude-newer 2026-04-23T23:59:59Z
PACKAGES_mwaa-3.3.1 := -e '.[s3]' -c constraints-mwaa-3.3.1.txt --exclude-newer 2026-08-12T08:36:00Z
# Two run at once, so the last starts when either of the others has ended.
CLUSTER_PARTS := cluster-airflow cluster-core cluster-production
# The cluster tests that only the soak runs, or that it runs at a larger size.
LONG_ON_CLUSTER := full_size or random_moments or frozen_store or for_a_while or waits_long or lost_node or large_archive
# It compares two periods' latencies, which another suite on the same cores would skew.
ON_IDLE_CORES := test_polling_does_not_slow_a_tasks_heartbeats
# Folders that nothing here imports, and that hold over half of the environment's Python.
UNUSED := tests|litellm|openai|ray|vertexai|agentplatform|pip|google/(ads|analytics|genai|cloud/(aiplatform|compute|data)\w*)

.PHONY: demo ui docs test unit-slow unit-fast integration minio testbed production cluster cluster-alone cluster-airflow cluster-core cluster-production matrix versions soak soak-cluster soak-local sweep-cost bench bench-transfers bench-commits bench-shards fast quick lint format constraints clean

demo: $(INSTALLED)  ## Fine-tune a language model through Airflow, then ask it a question
	@$(BIN)/python -m dev.demo

ui: $(INSTALLED)  ## Open the example DAGs in a real Airflow on loopback
	@$(BIN)/python -m dev.ui $(PORT)

docs: $(INSTALLED)  ## Serve the manual, with its search, on loopback
	$(BIN)/mkdocs serve

# Each suite waits for much of its time, so they run side by side.
test:  ## Every check; with CLUSTER=1, also those on a cluster
	@$(MAKE) --no-print-directory -j4 $(if $(CLUSTER),cluster) integration unit-slow unit-fast

unit-slow: minio
	$(BIN)/pytest tests/unit -m slow

unit-fast: $(if $(AIRFLOW),$(INSTALLED),lint)
	$(BIN)/pytest tests/unit -m 'not slow'
	$(BIN)/pytest tests/gpu

integration: minio
	$(BIN)/pytest tests/integration
	$(BIN)/pytest tests/programs

# The release of 2023 ignores conditional writes. Without micromamba, tests use a minio on the PATH.
minio: $(INSTALLED)  ## Install the S3 server that the tests start
	@! command -v micromamba > /dev/null || test -x $(VENV)/minio-2023/bin/minio || { \
		micromamba create -q -y -p $(abspath $(VENV))/minio -c conda-forge minio-server && \
		micromamba create -q -y -p $(abspath $(VENV))/minio-2023 -c conda-forge 'minio-server=2023'; }

testbed:
	@$(if $(KINETIC_TEST_KUBECONFIG),true,tests/testbed/testbed install || [ $$? = 3 ])

production: $(PRODUCTION)/installed  ## Install the production-shaped Airflow that the cluster suite starts

cluster: minio testbed production  ## The cluster suite, on the testbed or where KINETIC_TEST_KUBECONFIG points
ifdef KINETIC_TEST_KUBECONFIG
	$(BIN)/pytest tests/cluster
else
	@tests/testbed/testbed run $(MAKE) -k -j2 --no-print-directory $(CLUSTER_PARTS); status=$$?; \
	[ $$status != 3 ] && exit $$status; \
	printf '\n%s\n\n' "!!!!!!!! NO CLUSTER TEST RAN: THIS MACHINE CANNOT HOST THE TESTBED !!!!!!!!"
endif

# First the tests that need the cluster to themselves, and then the others in parts.
cluster-alone:
	$(BIN)/pytest tests/cluster --no-skips -m whole_cluster

cluster-airflow: cluster-alone
	$(BIN)/pytest tests/cluster --no-skips -m 'not whole_cluster and under_airflow'

cluster-core: cluster-alone
	$(BIN)/pytest tests/cluster --no-skips -m 'not whole_cluster and not under_airflow' --ignore tests/cluster/production

cluster-production: cluster-alone
	$(BIN)/pytest tests/cluster/production --no-skips -m 'not whole_cluster'

matrix:  ## `make test` on each Python and Airflow, each in an environment of its own
	@set -e; for python in $(PYTHONS); do for airflow in $(AIRFLOWS); do \
		$(MAKE) test PYTHON=python$$python AIRFLOW=$$airflow VENV=.venv-$$python-$$airflow; \
	done; done

versions: $(VERSIONS:%=$(KINETIC_TEST_VERSIONS)/%/installed)  ## Install the lowest versions, and MWAA's

$(KINETIC_TEST_VERSIONS)/%/installed: pyproject.toml $(wildcard constraints-mwaa-*.txt) | $(INSTALLED) testbed
	$(BIN)/uv venv --quiet --clear --python $(if $(filter mwaa-%,$*),$(MWAA_PYTHON),$(BIN)/python) $(@D)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python $(PACKAGES_$*)
	@touch $@

bench: minio  ## This provider beside Airflow's pod operators, on the testbed
	tests/testbed/testbed run $(BIN)/pytest tests/benchmarks/bench_*.py -s --no-skips

soak: minio production versions  ## 60 tasks on the testbed under random faults, chosen by SEED; and the tests that are too long for CI
	KINETIC_TEST_FULL_SIZE=1 $(BIN)/pytest tests/integration/test_page.py -s -k $(ON_IDLE_CORES)
	@$(MAKE) -k -j2 --no-print-directory soak-cluster soak-local

soak-cluster:
	SOAK_SEED=$(SEED) tests/testbed/testbed run $(BIN)/pytest tests/cluster/soak.py -s --no-skips
	SOAK_SEED=$(SEED) tests/testbed/testbed run $(BIN)/pytest tests/cluster/soak_shards.py -s --no-skips
	tests/testbed/testbed run $(BIN)/pytest tests/cluster/trainer_in_pods.py -s --no-skips
	tests/testbed/testbed run $(BIN)/pytest tests/cluster/in_pods/soak.py -s --no-skips
	KINETIC_TEST_FULL_SIZE=1 SOAK_SEED=$(SEED) PYTEST_ADDOPTS="-s -k '$(LONG_ON_CLUSTER)'" \
		tests/testbed/testbed run $(MAKE) -k -j2 --no-print-directory $(CLUSTER_PARTS)

soak-local:
	KINETIC_TEST_FULL_SIZE=1 $(BIN)/pytest tests/integration/test_waiting.py -k every_time
	KINETIC_TEST_FULL_SIZE=1 $(BIN)/pytest tests/integration -k '(full_size or old_jobs or test_resuming) and not $(ON_IDLE_CORES)'
	KINETIC_TEST_FULL_SIZE=1 $(BIN)/pytest tests/unit tests/programs -m full_size
	$(MAKE) sweep-cost AIRFLOW=3.4 VENV=.venv-3.4

sweep-cost: $(INSTALLED)  ## The pages of PostgreSQL that a sweep reads among a million XComs; needs AIRFLOW=3.4
	@$(BIN)/uv pip install --quiet --python $(BIN)/python -c $(PRODUCTION_PINS) asyncpg psycopg2-binary
	$(BIN)/pytest tests/benchmarks/sweep_cost.py -s --no-skips

bench-transfers: minio  ## Move inputs to a bucket and back; SCALE=10 for ten times the size, STORES=s3 for one kind
	$(BIN)/python -m tests.benchmarks.transfers $(SCALE) $(STORES)

bench-commits: $(INSTALLED)  ## Commit 1 GiB to a slow bucket, with and without waiting
	$(BIN)/python -m tests.benchmarks.commits

bench-shards: minio  ## Count the requests and memory of 10,000 and 100,000 shards; STORE=s3 for MinIO
	$(BIN)/python -m tests.benchmarks.shard_scale $(or $(STORE),directory) $(or $(SHARDS),10000 100000)

fast: $(INSTALLED)  ## The unit tests that start no process
	$(BIN)/pytest tests/unit -q -m 'not slow'

quick: lint minio  ## The checks that need no running Airflow
	$(BIN)/pytest tests/unit -q

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

format: $(INSTALLED)
	$(BIN)/ruff check --fix --exit-zero --quiet .
	$(BIN)/ruff format .
	$(BIN)/python -m dev.quotes

constraints: $(INSTALLED)  ## Pin the development environment again; UPGRADE=1 takes new releases
	$(BIN)/uv pip compile pyproject.toml --group dev --universal --python-version 3.11 \
		--no-header --no-annotate --quiet $(if $(UPGRADE),--upgrade) -o constraints.txt
	$(BIN)/uv pip compile pyproject.toml --group production --python-version 3.11 \
		--no-header --no-annotate --quiet $(if $(UPGRADE),--upgrade) -o $(PRODUCTION_PINS)

clean:
	rm -rf .venv .venv-* .airflow .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

# Compiling at install keeps Airflow's imports fast where Python writes no bytecode.
$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed; run: make PYTHON=python3.11")'
	@echo "Installing Airflow and the provider into $(VENV)..."
	@test -x $(BIN)/uv || { $(PYTHON) -m venv $(VENV) && $(BIN)/pip install --quiet -c constraints.txt uv; }
	@$(BIN)/uv pip install --quiet --python $(BIN)/python $(PINS_$(AIRFLOW)) -e . --group dev
	@# Some packages hold files that are not valid Python.
	@$(BIN)/python -m compileall -qq -j0 -x 'site-packages/(.*/)?($(UNUSED))/' $(VENV)/lib airflow_provider_kinetic || true
	@touch $@

# An environment of its own, as its providers would slow the start of every other Airflow.
$(PRODUCTION)/installed: $(INSTALLED) $(PRODUCTION_PINS)
	@$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(PRODUCTION)
	@$(BIN)/uv pip install --quiet --python $(PRODUCTION)/bin/python -c $(PRODUCTION_PINS) -e . --group production
	@touch $@
