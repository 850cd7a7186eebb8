package cluster

import (
	"cmp"
	"context"
	"net"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
)

// setHomeEnv makes the variables describe the home pod and the home API server. The
// container must still name its ConfigMaps and Secrets as at home.
func setHomeEnv(ctx context.Context, container *v1.Container, home *v1.Pod, in provider.Inputs) error {
	for i, variable := range container.Env {
		if variable.ValueFrom == nil || variable.ValueFrom.FieldRef == nil || strings.HasPrefix(variable.ValueFrom.FieldRef.FieldPath, "status.") {
			continue
		}
		value, err := in.Field(variable.ValueFrom.FieldRef.FieldPath)
		if err != nil {
			return err
		}
		container.Env[i] = v1.EnvVar{Name: variable.Name, Value: strings.ReplaceAll(value, "$", "$$")}
	}
	services, err := in.ServiceEnv()
	if err != nil {
		return err
	}
	defaults := apiServerEnv(services)
	if hasDottedHostname(home) {
		defaults = append(defaults, v1.EnvVar{Name: "HOSTNAME", Value: podspec.Hostname(home)})
	}
	// At home envFrom would replace a default, but here the default is in env, which wins.
	imported, err := envFromNames(ctx, container, in)
	if err != nil {
		return err
	}
	defaults = slices.DeleteFunc(defaults, func(variable v1.EnvVar) bool { return imported.Has(variable.Name) })
	// First, so that the container's own can refer to them and replace them.
	container.Env = slices.Concat(defaults, container.Env)
	return nil
}

// envFromNames returns the variables that the container's envFrom sets.
func envFromNames(ctx context.Context, container *v1.Container, in provider.Inputs) (sets.Set[string], error) {
	names := sets.New[string]()
	for _, from := range container.EnvFrom {
		var keys sets.Set[string]
		switch {
		case from.ConfigMapRef != nil:
			configMap, err := in.ConfigMap(ctx, from.ConfigMapRef.Name)
			if err != nil {
				return nil, err
			} else if configMap != nil {
				keys = sets.KeySet(configMap.Data)
			}
		case from.SecretRef != nil:
			secret, err := in.Secret(ctx, from.SecretRef.Name)
			if err != nil {
				return nil, err
			} else if secret != nil {
				keys = sets.KeySet(secret.Data)
			}
		}
		for key := range keys {
			names.Insert(from.Prefix + key)
		}
	}
	return names, nil
}

// apiServerEnv sets every variable that the remote kubelet would, whose own API
// server is always on port 443 of a Service.
func apiServerEnv(services []provider.EnvVar) []v1.EnvVar {
	home := map[string]string{}
	for _, variable := range services {
		home[variable.Name] = variable.Value
	}
	host, port := home["KUBERNETES_SERVICE_HOST"], home["KUBERNETES_SERVICE_PORT"]
	address := "tcp://" + net.JoinHostPort(host, port)
	vars := []v1.EnvVar{
		{Name: "KUBERNETES_SERVICE_HOST", Value: host},
		{Name: "KUBERNETES_SERVICE_PORT", Value: port},
		{Name: "KUBERNETES_SERVICE_PORT_HTTPS", Value: port},
		{Name: "KUBERNETES_PORT", Value: address},
	}
	for _, number := range slices.Compact([]string{"443", cmp.Or(port, "443")}) {
		link := "KUBERNETES_PORT_" + number + "_TCP"
		vars = append(vars, v1.EnvVar{Name: link, Value: address}, v1.EnvVar{Name: link + "_PROTO", Value: "tcp"},
			v1.EnvVar{Name: link + "_PORT", Value: port}, v1.EnvVar{Name: link + "_ADDR", Value: host})
	}
	return vars
}
