// Package cdi gives a container the devices that Container Device Interface specs describe.
package cdi

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
	"tags.cncf.io/container-device-interface/pkg/cdi"
)

// maxErrorText keeps the faults of broken specs fit for a container's status.
const maxErrorText = 1000

// IsAnnotation reports whether a plugin's annotation of this key names CDI devices.
func IsAnnotation(key string) bool { return strings.HasPrefix(key, cdi.AnnotationPrefix) }

// Names returns each device once that a plugin named, in its response's field or in its annotations.
// A pod's own annotations must never get here: it could then take any device.
func Names(named []string, annotations map[string]string) ([]string, error) {
	_, annotated, err := cdi.ParseAnnotations(annotations)
	if err != nil {
		return nil, fmt.Errorf("failed to parse CDI device annotations: %w", err)
	}
	slices.Sort(annotated)
	var names []string
	seen := map[string]bool{}
	for _, name := range slices.Concat(named, annotated) {
		if !seen[name] {
			seen[name] = true
			names = append(names, name)
		}
	}
	return names, nil
}

// Inject edits the spec. It reads the folders each time, so that nothing is watched or kept. A later folder
// overrides an earlier one, and a broken spec costs only its own devices.
func Inject(spec *specs.Spec, folders, names []string) error {
	cache, err := cdi.NewCache(cdi.WithAutoRefresh(false), cdi.WithSpecDirs(folders...))
	if err != nil {
		return err
	}
	unresolved, err := cache.InjectDevices(spec, names...)
	if len(unresolved) > 0 {
		err = fmt.Errorf("%w in %s", err, strings.Join(folders, ", "))
		broken := cache.GetErrors()
		for _, path := range slices.Sorted(maps.Keys(broken)) {
			err = fmt.Errorf("%w; %s: %w", err, path, errors.Join(broken[path]...))
		}
	}
	if err != nil {
		text := err.Error()
		return fmt.Errorf("CDI device injection failed: %.*s", maxErrorText, text)
	}
	return nil
}
