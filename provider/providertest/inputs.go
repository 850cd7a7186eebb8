package providertest

import (
	"context"
	"errors"
	"fmt"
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
	pod     *v1.Pod

	mu               sync.Mutex
	files            map[string][]provider.File
	envErr, filesErr error
	version          uint64
	pullSecrets      []*v1.Secret
	claims           map[string]*v1.PersistentVolume
	clusterDNS       []string
	configMaps       map[string]*v1.ConfigMap
	secrets          map[string]*v1.Secret
	serviceEnv       []provider.EnvVar
}

// SetConfigMap sets, or with nil removes, a ConfigMap, and announces the change.
func (in *Inputs) SetConfigMap(name string, configMap *v1.ConfigMap) {
	in.change(func() { in.configMaps[name] = configMap })
}

// SetSecret sets, or with nil removes, a Secret, and announces the change.
func (in *Inputs) SetSecret(name string, secret *v1.Secret) {
	in.change(func() { in.secrets[name] = secret })
}

// SetServiceEnv sets what ServiceEnv returns.
func (in *Inputs) SetServiceEnv(vars ...provider.EnvVar) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.serviceEnv = vars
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

// SetFilesError makes Files, ConfigMap and Secret fail, or with nil work again, and announces the change.
func (in *Inputs) SetFilesError(err error) { in.change(func() { in.filesErr = err }) }

// SetPullSecrets sets what PullSecrets returns.
func (in *Inputs) SetPullSecrets(secrets ...*v1.Secret) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.pullSecrets = secrets
}

// SetClaim binds the claim of the pod's volume of that name, or with nil unbinds
// it. As in a cluster, the change is not announced.
func (in *Inputs) SetClaim(volume string, bound *v1.PersistentVolume) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.claims == nil {
		in.claims = map[string]*v1.PersistentVolume{}
	}
	in.claims[volume] = bound
}

// SetClusterDNS sets what ClusterDNS returns.
func (in *Inputs) SetClusterDNS(addresses ...string) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.clusterDNS = addresses
}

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

// ConfigMap implements provider.Inputs.
func (in *Inputs) ConfigMap(_ context.Context, name string) (*v1.ConfigMap, error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	return in.configMaps[name].DeepCopy(), in.filesErr
}

// Secret implements provider.Inputs.
func (in *Inputs) Secret(_ context.Context, name string) (*v1.Secret, error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	return in.secrets[name].DeepCopy(), in.filesErr
}

// ServiceEnv implements provider.Inputs.
func (in *Inputs) ServiceEnv() ([]provider.EnvVar, error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	return slices.Clone(in.serviceEnv), nil
}

// Field implements provider.Inputs, for the pod's name, namespace and UID.
func (in *Inputs) Field(path string) (string, error) {
	switch path {
	case "metadata.name":
		return in.pod.Name, nil
	case "metadata.namespace":
		return in.pod.Namespace, nil
	case "metadata.uid":
		return string(in.pod.UID), nil
	}
	return "", fmt.Errorf("unsupported fieldPath: %s", path)
}

// FilesVersion implements provider.Inputs.
func (in *Inputs) FilesVersion() uint64 {
	in.mu.Lock()
	defer in.mu.Unlock()
	return in.version
}

// PullSecrets implements provider.Inputs.
func (in *Inputs) PullSecrets(context.Context) []*v1.Secret {
	in.mu.Lock()
	defer in.mu.Unlock()
	return slices.Clone(in.pullSecrets)
}

// Claim implements provider.Inputs.
func (in *Inputs) Claim(_ context.Context, volume *v1.Volume) (*v1.PersistentVolume, error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.claims[volume.Name] == nil {
		return nil, errors.New("PVC is not bound")
	}
	return in.claims[volume.Name].DeepCopy(), nil
}

// ClusterDNS implements provider.Inputs.
func (in *Inputs) ClusterDNS() []string {
	in.mu.Lock()
	defer in.mu.Unlock()
	return slices.Clone(in.clusterDNS)
}

// LastKnown implements provider.Inputs.
func (in *Inputs) LastKnown() bool { return false }
