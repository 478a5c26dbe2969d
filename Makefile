PYTHON ?= python3
BIN := $(if $(filter Windows_NT,$(OS)),Scripts,bin)
RUN := .venv/$(BIN)/python
HEAVY := .venv-heavy/$(BIN)/python
# Mesa's software Vulkan driver stands in for a GPU. `make test-webgpu MESA=` takes this machine's own instead.
MESA ?= .venv-mesa
ON_MESA = ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1 LD_LIBRARY_PATH="$(abspath $(MESA))/lib" \
	VK_ICD_FILENAMES="$(abspath $(MESA))/share/vulkan/icd.d/lvp_icd.$(shell uname -m).json"
# cuda12 or cuda13, as the driver says; nothing without a GPU.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA.*Version: *\(1[23]\).*/,cuda\1/p' | head -n 1)
# The development install links each file, so it is made again when one comes or goes.
SOURCE_FOLDERS := $(sort $(dir $(wildcard $(foreach depth,* */* */*/*,$(addsuffix /$(depth).py,rewriter rules cupy_kernels)))))

# Packages are installed uncompiled, and the tests start hundreds of processes, so Python must keep what it compiles.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-integration test-heavy test-webgpu test-windows test-arm lint kernels wheel benchmarks

.venv/ready: pyproject.toml $(SOURCE_FOLDERS)
	$(PYTHON) -m venv .venv
	$(RUN) -m pip install --quiet --no-compile --editable ".[dev$(CUDA)]"
	touch $@

# A layer over .venv, which shows that the core needs none of this. It finds the project there, and adds its extras.
SITE := -c "import sysconfig; print(sysconfig.get_path('purelib'))"
.venv-heavy/ready: .venv/ready tests/heavy-requirements.txt
	$(PYTHON) -m venv --without-pip .venv-heavy
	echo "import site; site.addsitedir(r'$$($(RUN) $(SITE))')" > "$$($(HEAVY) $(SITE))/base.pth"
	$(HEAVY) -m pip install --quiet --no-compile --requirement tests/heavy-requirements.txt "onnx-qmoe[genai,olive,webgpu]"
	touch $@

.venv-mesa:
	micromamba create --yes --quiet --prefix $(abspath $@) --channel conda-forge mesa-lavapipe libvulkan-loader

demo: .venv/ready
	$(RUN) fixtures/build_cases.py demo fixtures/exports/qwen3moe-mobius_cuda-fp16
	$(RUN) -m onnx_qmoe rewrite demo/qwen3moe-mobius_cuda-fp16/model.onnx --force --report demo/report.html

# The workers fill the cores, so BLAS threads would only wait for one another.
test: export OPENBLAS_NUM_THREADS = 1
test: .venv/ready
	$(RUN) -m pytest --quiet --numprocesses auto --maxprocesses 8 --dist worksteal

# A few of the heavy and WebGPU tests, one for each thing that we are used with.
test-integration: .venv-heavy/ready $(MESA)
	$(if $(MESA),$(ON_MESA)) $(HEAVY) -m pytest --quiet -m integration $(shell grep -rl mark.integration tests --include=*.py)

test-heavy: .venv-heavy/ready
	$(HEAVY) -m pip install --quiet --no-compile --requirement tests/writers-requirements.txt
	$(HEAVY) -m pytest --quiet -m heavy

test-webgpu: .venv-heavy/ready $(MESA)
	$(if $(MESA),$(ON_MESA)) $(HEAVY) -m pytest --quiet -m webgpu

# Emulated, so they show what is right, and not how fast. TESTS names some; all take hours on Arm.
test-windows test-arm: test-%:
	.ci/other_machine.sh $* .venv-$*
	.venv-$*/python -m pytest --quiet $(TESTS)

lint: .venv/ready
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	.venv/$(BIN)/lint-imports

kernels: .venv/ready
	$(RUN) -m pip install --quiet --upgrade --target .venv/nvrtc12 "nvidia-cuda-nvrtc-cu12==12.*"
	$(RUN) -m pip install --quiet --upgrade --target .venv/nvrtc13 "nvidia-cuda-nvrtc==13.*"
	$(RUN) .ci/compile_kernels.py .venv/nvrtc12
	$(RUN) .ci/compile_kernels.py .venv/nvrtc13

wheel: .venv/ready
	$(RUN) .ci/check_wheel.py

benchmarks: .venv/ready
	$(RUN) -m benchmarks
