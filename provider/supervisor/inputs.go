package supervisor

import (
	"context"
	"errors"
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
)

// NoCluster is the provider.Inputs of a pod that runs with no API server. It resolves
// literal variables and $(NAME), and a pod that refers to anything else waits with an
// error. Embed it to answer more.
type NoCluster struct{}

var errNoCluster = errors.New("there is no cluster to read it from")

// Env implements provider.Inputs.
func (NoCluster) Env(_ context.Context, container *v1.Container, facts provider.EnvFacts) (provider.Env, error) {
	if len(container.EnvFrom) > 0 {
		return provider.Env{}, fmt.Errorf("envFrom: %w", errNoCluster)
	}
	vars := slices.Clone(facts.Vars)
	for _, variable := range container.Env {
		if variable.ValueFrom != nil {
			return provider.Env{}, fmt.Errorf("variable %s: %w", variable.Name, errNoCluster)
		}
		resolved := provider.EnvVar{Name: variable.Name, Value: expand(variable.Value, vars)}
		if i := indexOfVar(vars, variable.Name); i < 0 {
			vars = append(vars, resolved)
		} else if i >= len(facts.Vars) {
			vars[i] = resolved
		}
	}
	for _, variable := range facts.Defaults {
		if indexOfVar(vars, variable.Name) < 0 {
			vars = append(vars, variable)
		}
	}
	env := provider.Env{Vars: vars, VolumeMounts: expandSubPaths(container.VolumeMounts, vars)}
	for _, word := range container.Command {
		env.Command = append(env.Command, expand(word, vars))
	}
	for _, word := range container.Args {
		env.Args = append(env.Args, expand(word, vars))
	}
	return env, nil
}

// Files implements provider.Inputs.
func (NoCluster) Files(context.Context, *v1.Volume) ([]provider.File, error) {
	return nil, errNoCluster
}

// ConfigMap implements provider.Inputs.
func (NoCluster) ConfigMap(context.Context, string) (*v1.ConfigMap, error) { return nil, errNoCluster }

// Secret implements provider.Inputs.
func (NoCluster) Secret(context.Context, string) (*v1.Secret, error) { return nil, errNoCluster }

// Claim implements provider.Inputs.
func (NoCluster) Claim(context.Context, *v1.Volume) (*v1.PersistentVolume, error) {
	return nil, errNoCluster
}

// Field implements provider.Inputs.
func (NoCluster) Field(string) (string, error) { return "", errNoCluster }

// ServiceEnv implements provider.Inputs.
func (NoCluster) ServiceEnv() ([]provider.EnvVar, error) { return nil, nil }

// FilesVersion implements provider.Inputs.
func (NoCluster) FilesVersion() uint64 { return 0 }

// PullSecrets implements provider.Inputs.
func (NoCluster) PullSecrets(context.Context) []*v1.Secret { return nil }

// ClusterDNS implements provider.Inputs.
func (NoCluster) ClusterDNS() []string { return nil }

// LastKnown implements provider.Inputs.
func (NoCluster) LastKnown() bool { return false }

func indexOfVar(vars []provider.EnvVar, name string) int {
	return slices.IndexFunc(vars, func(v provider.EnvVar) bool { return v.Name == name })
}

// expand resolves each $(NAME) in the text.
func expand(text string, vars []provider.EnvVar) string {
	return podspec.Expand(text, func(name string) (string, bool) {
		if i := indexOfVar(vars, name); i >= 0 {
			return vars[i].Value, true
		}
		return "", false
	})
}

// expandSubPaths returns the mounts with each subPathExpr turned into a subPath.
func expandSubPaths(mounts []v1.VolumeMount, vars []provider.EnvVar) []v1.VolumeMount {
	mounts = slices.Clone(mounts)
	for i := range mounts {
		if mount := &mounts[i]; mount.SubPathExpr != "" {
			mount.SubPath = expand(mount.SubPathExpr, vars)
			mount.SubPathExpr = ""
		}
	}
	return mounts
}
