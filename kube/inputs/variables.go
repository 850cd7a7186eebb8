package inputs

import (
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
)

// maxExpansion bounds what one container's references may expand to. No system
// starts a program with as much, and a few variables that each double the last
// would otherwise exhaust the agent's memory.
const maxExpansion = 8 << 20

// variables is a container's environment while it is being built.
type variables struct {
	values map[string]string
	// fixed names the provider's variables, in its order. The pod cannot change them.
	fixed    []string
	expanded int
	// secret names the variables whose values hold a Secret's, whole or in part.
	secret sets.Set[string]
}

// newVariables keeps and modifies the map of defaults.
func newVariables(fixed []provider.EnvVar, defaults map[string]string) *variables {
	v := &variables{values: defaults, secret: sets.New[string]()}
	for _, variable := range fixed {
		v.values[variable.Name] = variable.Value
		if !slices.Contains(v.fixed, variable.Name) {
			v.fixed = append(v.fixed, variable.Name)
		}
	}
	return v
}

func (v *variables) set(name, value string, secret bool) {
	if slices.Contains(v.fixed, name) {
		return
	}
	v.values[name] = value
	if secret {
		v.secret.Insert(name)
	} else {
		v.secret.Delete(name)
	}
}

// refersToSecret reports whether the text would expand to any part of a Secret's value.
func (v *variables) refersToSecret(text string) (refers bool) {
	podspec.Expand(text, func(name string) (string, bool) {
		refers = refers || v.secret.Has(name)
		return "", true
	})
	return refers
}

// lookup gives empty values once past maxExpansion, which env then reports.
func (v *variables) lookup(name string) (string, bool) {
	if v.expanded > maxExpansion {
		return "", true
	}
	value, known := v.values[name]
	v.expanded += len(value)
	return value, known
}

// env lists the variables, the provider's first and the rest by name, and expands
// the container's references to them. Its errors quote no value, because any may be a Secret's.
func (v *variables) env(container *v1.Container) (provider.Env, error) {
	env := provider.Env{Command: v.expandAll(container.Command), Args: v.expandAll(container.Args)}
	var err error
	env.VolumeMounts, err = v.expandMounts(container.VolumeMounts)
	if v.expanded > maxExpansion {
		return provider.Env{}, fmt.Errorf("the container's $(NAME) references expand to more than %d MiB", maxExpansion>>20)
	}
	if err != nil {
		return provider.Env{}, err
	}

	if words := slices.Concat(container.Command, container.Args); len(words) > 0 {
		env.SecretCommand = v.refersToSecret(words[0])
	}
	env.SecretSubPath = slices.ContainsFunc(container.VolumeMounts, func(mount v1.VolumeMount) bool {
		return v.refersToSecret(mount.SubPathExpr)
	})

	others := slices.DeleteFunc(slices.Sorted(maps.Keys(v.values)), func(name string) bool { return slices.Contains(v.fixed, name) })
	for _, name := range slices.Concat(v.fixed, others) {
		if strings.ContainsRune(v.values[name], 0) {
			return provider.Env{}, fmt.Errorf("the value of environment variable %q contains a NUL byte", name)
		}
		env.Vars = append(env.Vars, provider.EnvVar{Name: name, Value: v.values[name]})
	}
	return env, nil
}

func (v *variables) expandAll(texts []string) []string {
	var expanded []string
	for _, text := range texts {
		expanded = append(expanded, podspec.Expand(text, v.lookup))
	}
	return expanded
}

func (v *variables) expandMounts(mounts []v1.VolumeMount) ([]v1.VolumeMount, error) {
	mounts = slices.Clone(mounts)
	for i, mount := range mounts {
		if mount.SubPathExpr == "" {
			continue
		}
		missing := sets.New[string]()
		subPath := podspec.Expand(mount.SubPathExpr, func(name string) (string, bool) {
			value, _ := v.lookup(name)
			if value == "" {
				missing.Insert(name)
			}
			return value, true
		})
		switch {
		case len(missing) > 0:
			return nil, fmt.Errorf("missing value for %s", strings.Join(sets.List(missing), ", "))
		case path.IsAbs(subPath):
			return nil, fmt.Errorf("subPathExpr %q of volume %q must not expand to an absolute path", mount.SubPathExpr, mount.Name)
		case slices.Contains(strings.Split(subPath, "/"), ".."):
			return nil, fmt.Errorf("subPathExpr %q of volume %q must not expand to a path that contains '..'", mount.SubPathExpr, mount.Name)
		}
		mounts[i].SubPath, mounts[i].SubPathExpr = subPath, ""
	}
	return mounts, nil
}
