package upstream

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
)

// Check implements provider.Provider. It refuses a variable that refers to the pod's
// status or to one of its files, neither of which exists yet when CreatePod is called.
func (a *adapter) Check(pod *v1.Pod) error {
	var refusals podspec.Refusals
	for _, container := range podspec.Containers(pod) {
		for i, variable := range container.Env {
			from, path := variable.ValueFrom, container.Path.Child("env").Index(i).Child("valueFrom")
			if from == nil {
				continue
			}
			refusals.Add(from.FileKeyRef != nil, path.Child("fileKeyRef"), "variables are resolved before a virtual-kubelet provider gets the pod")
			if from.FieldRef != nil && !a.options.SkipDownwardAPIResolution {
				refusals.Add(isStatusField(from.FieldRef), path.Child("fieldRef"), from.FieldRef.FieldPath+" is not known when a virtual-kubelet provider gets the pod")
			}
		}
	}
	return refusals.Err()
}

func isStatusField(ref *v1.ObjectFieldSelector) bool {
	return strings.HasPrefix(ref.FieldPath, "status.")
}

// envResolver turns env and envFrom into plain values, by upstream's rules. Inputs.Env
// follows the kubelet's, which differ, and gives none of upstream's events.
type envResolver struct {
	inputs provider.Inputs
	warn   func(reason, message string)
}

// envSource is a ConfigMap or a Secret that a container refers to.
type envSource struct {
	kind     objectKind
	name     string
	optional bool
}

func (s envSource) String() string {
	return fmt.Sprintf("%s %q", strings.ToLower(string(s.kind)), s.name)
}

// subject is the source's part of an event's reason, such as OptionalSecret.
func (s envSource) subject() string {
	if s.optional {
		return "Optional" + string(s.kind)
	}
	return "Mandatory" + string(s.kind)
}

func (r envResolver) resolvePod(ctx context.Context, pod *v1.Pod) error {
	serviceVars, err := r.inputs.ServiceEnv()
	if err != nil {
		return err
	}
	services := map[string]string{}
	for _, variable := range serviceVars {
		services[variable.Name] = variable.Value
	}
	for _, container := range podspec.Containers(pod) {
		if err := r.resolveContainer(ctx, container.Container, services); err != nil {
			return err
		}
	}
	sortEnv(pod)
	return nil
}

func (r envResolver) resolveContainer(ctx context.Context, container *v1.Container, services map[string]string) error {
	values := maps.Clone(services)
	for _, from := range container.EnvFrom {
		if err := r.addEnvFrom(ctx, from, values); err != nil {
			return err
		}
	}
	for _, variable := range container.Env {
		if variable.ValueFrom == nil {
			values[variable.Name] = podspec.Expand(variable.Value, func(name string) (string, bool) {
				value, known := values[name]
				return value, known
			})
			continue
		}
		value, found, err := r.valueFrom(ctx, variable)
		if err != nil {
			return err
		}
		if found {
			values[variable.Name] = value
		}
	}
	container.EnvFrom = []v1.EnvFromSource{}
	container.Env = make([]v1.EnvVar, 0, len(values))
	for name, value := range values {
		container.Env = append(container.Env, v1.EnvVar{Name: name, Value: value})
	}
	return nil
}

func (r envResolver) addEnvFrom(ctx context.Context, from v1.EnvFromSource, values map[string]string) error {
	var source envSource
	switch {
	case from.ConfigMapRef != nil:
		source = envSource{configMapKind, from.ConfigMapRef.Name, ptr.Deref(from.ConfigMapRef.Optional, false)}
	case from.SecretRef != nil:
		source = envSource{secretKind, from.SecretRef.Name, ptr.Deref(from.SecretRef.Optional, false)}
	default:
		return nil
	}
	data, err := r.read(ctx, source)
	var invalid []string
	for _, key := range slices.Sorted(maps.Keys(data)) {
		if name := from.Prefix + key; len(validation.IsEnvVarName(name)) > 0 {
			invalid = append(invalid, name)
		} else {
			values[name] = data[key]
		}
	}
	if len(invalid) > 0 {
		r.warn("InvalidEnvironmentVariableNames", fmt.Sprintf("Left out of %s, as they are not valid names of variables: %s", source, strings.Join(invalid, ", ")))
	}
	return err
}

func (r envResolver) valueFrom(ctx context.Context, variable v1.EnvVar) (value string, found bool, err error) {
	var source envSource
	var key string
	switch from := variable.ValueFrom; {
	case from.ConfigMapKeyRef != nil:
		source = envSource{configMapKind, from.ConfigMapKeyRef.Name, ptr.Deref(from.ConfigMapKeyRef.Optional, false)}
		key = from.ConfigMapKeyRef.Key
	case from.SecretKeyRef != nil:
		source = envSource{secretKind, from.SecretKeyRef.Name, ptr.Deref(from.SecretKeyRef.Optional, false)}
		key = from.SecretKeyRef.Key
	case from.FieldRef != nil && !isStatusField(from.FieldRef):
		value, err = r.inputs.Field(from.FieldRef.FieldPath)
		return value, err == nil, err
	default:
		r.warn("UnresolvedEnvironmentVariable", fmt.Sprintf("Left out %s, as its kind of valueFrom is not resolved for a virtual-kubelet provider", variable.Name))
		return "", false, nil
	}
	data, err := r.read(ctx, source)
	if data == nil {
		return "", false, err
	}
	if value, found = data[key]; !found {
		err = r.fail(source, source.subject()+"KeyNotFound", fmt.Sprintf("%s has no key %q", source, key))
	}
	return value, found, err
}

// read returns nil, and no error, for an optional source that does not exist.
func (r envResolver) read(ctx context.Context, source envSource) (map[string]string, error) {
	data := map[string]string{}
	var exists bool
	var err error
	if source.kind == secretKind {
		var secret *v1.Secret
		if secret, err = r.inputs.Secret(ctx, source.name); secret != nil {
			exists = true
			for key, value := range secret.Data {
				data[key] = string(value)
			}
		}
	} else {
		var configMap *v1.ConfigMap
		if configMap, err = r.inputs.ConfigMap(ctx, source.name); configMap != nil {
			exists = true
			maps.Copy(data, configMap.Data)
		}
	}
	switch {
	case err != nil:
		// Unlike upstream's cache, a read can fail for a moment. Even an optional source is
		// then waited for, or the pod would run without its values for good.
		r.warn("FailedToRead"+source.subject(), err.Error())
		return nil, err
	case !exists:
		return nil, r.fail(source, source.subject()+"NotFound", source.String()+" not found")
	}
	return data, nil
}

// fail records the event, and returns an error unless the source is optional.
func (r envResolver) fail(source envSource, reason, message string) error {
	r.warn(reason, message)
	if source.optional {
		return nil
	}
	return errors.New(message)
}

// sortEnv sorts resolved variables by name, so that two pods can be compared.
func sortEnv(pod *v1.Pod) {
	for _, container := range podspec.Containers(pod) {
		slices.SortFunc(container.Env, func(a, b v1.EnvVar) int { return cmp.Compare(a.Name, b.Name) })
	}
}
