package providertest

import (
	"context"
	"slices"
	"strings"
	"sync"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
)

// Inputs is a provider.Inputs whose answers a test sets. Variables are the
// container's literal ones, and nothing is expanded.
type Inputs struct {
	changed func()

	mu               sync.Mutex
	files            map[string][]provider.File
	envErr, filesErr error
	version          uint64
}

// SetFiles sets a volume's content, and announces the change.
func (in *Inputs) SetFiles(volume string, files ...provider.File) {
	in.change(func() {
		if in.files == nil {
			in.files = map[string][]provider.File{}
		}
		in.files[volume] = slices.SortedFunc(slices.Values(files), func(a, b provider.File) int { return strings.Compare(a.Path, b.Path) })
	})
}

// SetEnvError makes Env fail, or with nil work again, and announces the change.
func (in *Inputs) SetEnvError(err error) { in.change(func() { in.envErr = err }) }

// SetFilesError makes Files fail, or with nil work again, and announces the change.
func (in *Inputs) SetFilesError(err error) { in.change(func() { in.filesErr = err }) }

func (in *Inputs) change(apply func()) {
	in.mu.Lock()
	defer in.mu.Unlock()
	apply()
	in.version++
	if in.changed != nil {
		in.changed()
	}
}

// Env implements provider.Inputs.
func (in *Inputs) Env(_ context.Context, container *v1.Container, facts provider.EnvFacts) (provider.Env, error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.envErr != nil {
		return provider.Env{}, in.envErr
	}
	vars := slices.Clone(facts.Vars)
	for _, variable := range container.Env {
		switch i := slices.IndexFunc(vars, func(v provider.EnvVar) bool { return v.Name == variable.Name }); {
		case i < 0:
			vars = append(vars, provider.EnvVar{Name: variable.Name, Value: variable.Value})
		case i >= len(facts.Vars):
			vars[i].Value = variable.Value
		}
	}
	return provider.Env{
		Vars:         vars,
		Command:      slices.Clone(container.Command),
		Args:         slices.Clone(container.Args),
		VolumeMounts: slices.Clone(container.VolumeMounts),
	}, nil
}

// Files implements provider.Inputs.
func (in *Inputs) Files(_ context.Context, volume *v1.Volume) ([]provider.File, error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.filesErr != nil {
		return nil, in.filesErr
	}
	return slices.Clone(in.files[volume.Name]), nil
}

// FilesVersion implements provider.Inputs.
func (in *Inputs) FilesVersion() uint64 {
	in.mu.Lock()
	defer in.mu.Unlock()
	return in.version
}
