"""The parts of a step's cache key: its settings, the code that it imports, and the libraries that this code imports."""

import re
import sys
from collections.abc import Collection, Iterable
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any, get_args

from sser_hpc.features.extractors.registry import EXTRACTORS, find_external_extractor, get_unused_options
from sser_hpc.files import compute_key
from sser_hpc.fingerprints import Sources, compute_import_closure, find_module_path, hash_source
from sser_hpc.methods.base import MethodDefinition
from sser_hpc.methods.registry import METHODS
from sser_hpc.planning.code_snapshot import PACKAGE_DIRECTORY, read_package_sources
from sser_hpc.plugins import list_plugin_files, read_uninstalled_sources
from sser_hpc.registries import LazyFunction
from sser_hpc.spec.features import FeaturesConfig
from sser_hpc.spec.resources import SiteConfig
from sser_hpc.spec.schema import Spec
from sser_hpc.spec.section import Section

Versions = dict[str, str]  # a code digest or library version, by name
ImportEdge = tuple[str, str]  # importer and imported module, relative to the package


_EXTRACTION = "features.extraction"
_EXTRACTOR_REGISTRY = "features.extractors.registry"
_METHOD_REGISTRY = "methods.registry"
_AUGMENTATION_IMPORT = (_EXTRACTION, "features.augmentation")
_DEGRADATION_IMPORT = (_EXTRACTION, "features.degradation")
_INVERSION_IMPORT = ("analysis.audit", "analysis.inversion.audit")
_RUN_MODULES = ("execution.training_context", "execution.runs", _EXTRACTION)
# These parse, store, hash or schedule, and compute no value of an output.
_INFRASTRUCTURE_PACKAGES = frozenset(
    {
        "h5py",
        "huggingface_hub",
        "psutil",
        "pydantic",
        "safetensors",
        "submitit",
        "tensorboardX",
        "threadpoolctl",
        "xxhash",
        "yaml",
    }
)
_DISTRIBUTION_NAMES = {"sklearn": "scikit-learn"}  # avoids `packages_distributions`, which reads every RECORD file


def _read_version(distribution_name: str) -> str:
    """Return `metadata.version(distribution_name)` without parsing the long description, which takes milliseconds."""
    distribution = metadata.distribution(distribution_name)
    match = re.search(r"^Version: (.+)", distribution.read_text("METADATA") or "", re.MULTILINE)
    return match[1] if match else distribution.version


@cache
def _get_library_versions(package: str) -> Versions:
    name = _DISTRIBUTION_NAMES.get(package, package)
    try:
        return {name: _read_version(name)}
    except metadata.PackageNotFoundError:
        distributions = metadata.packages_distributions().get(package, []) if find_spec(package) else []
        if not distributions:
            return {name: "absent"}
        return {distribution: metadata.version(distribution) for distribution in distributions}


def _select_libraries(packages: Iterable[str]) -> list[str]:
    return sorted(set(packages) - sys.stdlib_module_names - _INFRASTRUCTURE_PACKAGES)


def _collect_library_versions(packages: Iterable[str]) -> Versions:
    return dict(item for package in _select_libraries(packages) for item in _get_library_versions(package).items())


@cache
def _compute_versions(
    entry_modules: tuple[str, ...], skipped_imports: frozenset[ImportEdge] = frozenset()
) -> tuple[str, Versions]:
    """Return the digest of the import closure of `entry_modules`, and the versions of the libraries it imports."""
    sources = read_package_sources()
    closure = compute_import_closure(
        sources,
        [f"{PACKAGE_DIRECTORY.name}.{module}" for module in entry_modules],
        [
            (f"{PACKAGE_DIRECTORY.name}.{importer}", f"{PACKAGE_DIRECTORY.name}.{imported}")
            for importer, imported in skipped_imports
        ],
    )
    directories = {path.rpartition("/")[0] for path in closure.digests}
    data_digests = {
        path: hash_source(path, content)
        for path, content in sources.items()
        if not path.endswith(".py") and path.rpartition("/")[0] in directories
    }
    return compute_key(closure.digests, data_digests), _collect_library_versions(closure.external_packages)


def _get_relative_name(module: str) -> str:
    return module.partition(".")[2]


@cache
def _get_section_modules(section: type[Section]) -> dict[str, str]:
    """Map each subsection of `section` to the module that defines it."""
    return {
        name: _get_relative_name(annotation.__module__)
        for name, field in section.model_fields.items()
        for annotation in (field.annotation, *get_args(field.annotation))
        if isinstance(annotation, type) and issubclass(annotation, Section)
    }


def _get_unused_section_imports(section: type[Section], used_keys: Collection[str]) -> frozenset[ImportEdge]:
    """Return the imports by which `section` reaches the modules that define none of its `used_keys`."""
    modules = _get_section_modules(section)
    unused_modules = set(modules.values()) - {module for key, module in modules.items() if key in used_keys}
    return frozenset((_get_relative_name(section.__module__), module) for module in unused_modules)


def _get_unused_extractor_imports(features: FeaturesConfig) -> frozenset[ImportEdge]:
    feature_sets = {part.set for part in features.parts.values()}
    modules = {name: _get_relative_name(extractor.extract.__module__) for name, extractor in EXTRACTORS.items()}
    unused_modules = set(modules.values()) - {modules.get(name) for name in feature_sets}
    used_options = FeaturesConfig.model_fields.keys() - set.intersection(*map(get_unused_options, feature_sets))
    registry_imports = {(_EXTRACTOR_REGISTRY, module) for module in unused_modules}
    return _get_unused_section_imports(FeaturesConfig, used_options) | registry_imports


def _get_method_modules(method: MethodDefinition) -> tuple[str, ...]:
    """Return the modules of a built-in `method`'s `train` and `load`."""
    functions = method.train, method.load
    modules = (function.module if isinstance(function, LazyFunction) else function.__module__ for function in functions)
    return tuple(map(_get_relative_name, modules))


def _get_unused_method_imports(method_name: str) -> frozenset[ImportEdge]:
    """Return the registry's imports of the `definition` modules that do not define `method_name`."""
    modules = {
        name: f"{_get_method_modules(method)[0].rpartition('.')[0]}.definition" for name, method in METHODS.items()
    }
    unused_modules = set(modules.values()) - {modules.get(method_name)}
    sources = read_package_sources()
    return frozenset(
        (_METHOD_REGISTRY, module)
        for module in unused_modules
        if find_module_path(sources, f"{PACKAGE_DIRECTORY.name}.{module}")
    )


def get_feature_settings(features: FeaturesConfig) -> dict[str, Any]:
    """Dump `features` without the options of other extractors."""
    unused_options: dict[str, Any] = dict.fromkeys(get_unused_options(features.set), True)
    unused_options["extra"] = {name: get_unused_options(extra_set.set) for name, extra_set in features.extra.items()}
    return features.model_dump(mode="json", exclude=unused_options)


def _get_reference_versions(reference: str) -> Versions:
    sources = {path: file.read_bytes() for path, file in list_plugin_files(reference).items()}
    return get_plugin_versions(reference, sources)


def get_run_settings(spec: Spec) -> dict[str, Any]:
    """Return the settings of `spec` that are part of a run's cache key."""
    return {**spec.get_run_settings(), "features": get_feature_settings(spec.features)}


def get_feature_versions(features: FeaturesConfig, *, augmented: bool = False, degraded: bool = False) -> Versions:
    """Return the code digest and library versions of the main set of `features`, or of its altered copies.

    Versions are truncated to MAJOR.MINOR, so a patch release or a local tag such as `+cpu` keeps the cached features.
    """
    skipped_imports = _get_unused_extractor_imports(features.parts[""])
    if not augmented:
        skipped_imports |= {_AUGMENTATION_IMPORT}
    if not degraded:
        skipped_imports |= {_DEGRADATION_IMPORT}
    digest, libraries = _compute_versions((_EXTRACTION,), skipped_imports)
    if entry := find_external_extractor(features.set):
        libraries = libraries | _get_reference_versions(entry.reference)
    for reference in features.parts[""].plugin_references:
        libraries = libraries | _get_reference_versions(reference)
    releases = {name: ".".join(version.partition("+")[0].split(".")[:2]) for name, version in libraries.items()}
    return {f"{features.set} code": digest, **releases}


def _compute_step_versions(name: str, spec: Spec, *entry_modules: str) -> Versions:
    """Return the versions of a step that trains or loads `spec.method`, without unused methods and extractors.

    Sections that the run does not use are also excluded.
    """
    used_sections = {section for section, value in spec.get_run_settings().items() if value is not None}
    skipped_imports = (
        _get_unused_extractor_imports(spec.features)
        | _get_unused_method_imports(spec.method)
        | _get_unused_section_imports(Spec, used_sections)
    )
    if not (spec.audit and spec.audit.inversion):
        skipped_imports |= {_INVERSION_IMPORT}
    method_modules = _get_method_modules(METHODS[spec.method]) if spec.method in METHODS else ()
    digest, libraries = _compute_versions((*entry_modules, *_RUN_MODULES, *method_modules), skipped_imports)
    return {f"{name} code": digest, **libraries}


def get_run_versions(spec: Spec) -> Versions:
    """Return the code digest and library versions of a run of `spec`."""
    if not spec.trains:
        return get_feature_versions(spec.features)
    return _compute_step_versions(f"{spec.method} on {spec.features.set}", spec)


def get_sweep_versions(spec: Spec) -> Versions:
    """Return the code digest and library versions of the sweep of `spec`."""
    return _compute_step_versions("sweep", spec, "execution.tuning.driver")


def get_explanation_versions(spec: Spec) -> Versions:
    """Return the code digest and library versions of the explanation step of `spec`."""
    return _compute_step_versions("explanation", spec, "execution.steps.explanation_writer")


def get_report_versions() -> Versions:
    """Return the code digest and library versions of the report."""
    digest, libraries = _compute_versions(("report.builder",))
    return {"report code": digest, **libraries}


def get_ensemble_versions() -> Versions:
    """Return the code digest and library versions of averaging runs into an ensemble."""
    digest, libraries = _compute_versions(("execution.averaging",))
    return {"ensemble code": digest, **libraries}


def get_plugin_versions(reference: str, plugin_sources: Sources) -> Versions:
    """Return the code digest and library versions of the plug-in `reference`.

    The digest covers every file in `plugin_sources` and their imports from this package and from other source trees.
    """
    sources = {**read_package_sources(), **plugin_sources}
    module = reference.partition(":")[0]
    entry_modules = [path.removesuffix(".py").replace("/", ".") for path in plugin_sources if path.endswith(".py")]
    entry_modules = [name for name in entry_modules if find_module_path(sources, name)]
    if module.partition(".")[0] == PACKAGE_DIRECTORY.name:
        entry_modules.append(module)
    while True:
        closure = compute_import_closure(sources, entry_modules)
        libraries = _select_libraries(closure.external_packages)
        imported_sources = {
            path: content for name in libraries for path, content in read_uninstalled_sources(name).items()
        }
        if not imported_sources.keys() - sources.keys():
            break
        sources |= imported_sources
    # Entry point metadata lists what one experiment uses, and is not code.
    file_digests = {path: hash_source(path, code) for path, code in plugin_sources.items() if ".dist-info/" not in path}
    return {f"plug-in {reference}": compute_key(file_digests, closure.digests), **_collect_library_versions(libraries)}


def get_runtime_versions(site: SiteConfig) -> Versions:
    """Return a digest of the containers and Pythons of `site`, whose libraries may differ from the launcher's."""
    command = [*site.container, *filter(None, [site.python]), *(site.cpu_container or ())]
    command += filter(None, [site.cpu_python])
    file_stats = [(file.stat().st_size, int(file.stat().st_mtime)) for file in map(Path, command) if file.is_file()]
    return {"runtime": compute_key(command, file_stats)} if command else {}
