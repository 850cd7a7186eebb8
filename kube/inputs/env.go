package inputs

import (
	"context"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
	"sync"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
)

// Env implements provider.Inputs.
func (p *podInputs) Env(ctx context.Context, container *v1.Container, facts provider.EnvFacts) (provider.Env, error) {
	if p.released() {
		return provider.Env{}, errReleased
	}
	pod := p.pod.Load()
	serviceVars, err := p.resolver.serviceVars(pod)
	if err != nil {
		return provider.Env{}, err
	}
	reader := envReader{
		container: container,
		namespace: pod.Namespace,
		downward:  p.downwardAPI(pod),
		reads:     p.readSources(ctx, pod.Namespace, container),
	}
	reader.downward.podIPs = facts.PodIPs
	reader.fileKey = facts.FileKey
	vars := newVariables(facts.Vars, serviceVars)
	err = reader.addTo(ctx, vars)

	// A source is watched only while it keeps the container from starting.
	me := follower{pod: p, container: container.Name}
	for s, read := range reader.reads {
		if read.blocking {
			p.resolver.origin.follow(me, s, read.content)
		} else {
			p.resolver.origin.unfollow(me, s)
		}
	}
	if err != nil {
		return provider.Env{}, err
	}
	for _, variable := range facts.Defaults {
		if _, set := vars.values[variable.Name]; !set {
			vars.values[variable.Name] = variable.Value
		}
	}
	return vars.env(container)
}

// sourceRead is the outcome of reading one source.
type sourceRead struct {
	content *Content
	err     error
	// blocking says that the container cannot start because of this source.
	blocking bool
}

// readSources reads, in parallel, each source that the container's environment names.
func (p *podInputs) readSources(ctx context.Context, namespace string, container *v1.Container) map[Source]*sourceRead {
	reads := map[Source]*sourceRead{}
	for _, from := range container.EnvFrom {
		if ref, ok := wholeRef(namespace, from); ok {
			reads[ref.source] = &sourceRead{}
		}
	}
	for _, variable := range container.Env {
		if ref, ok := keyRef(namespace, variable.ValueFrom); ok {
			reads[ref.source] = &sourceRead{}
		}
	}
	var running sync.WaitGroup
	for s, read := range reads {
		running.Go(func() { read.content, read.err = p.resolver.origin.readFresh(ctx, p, s) })
	}
	running.Wait()
	return reads
}

// sourceRef is a container's reference to a source, or to one key of it.
type sourceRef struct {
	source   Source
	key      string
	optional bool
}

func wholeRef(namespace string, from v1.EnvFromSource) (sourceRef, bool) {
	if ref := from.ConfigMapRef; ref != nil {
		return sourceRef{source: Source{ConfigMapKind, namespace, ref.Name}, optional: isTrue(ref.Optional)}, true
	}
	if ref := from.SecretRef; ref != nil {
		return sourceRef{source: Source{SecretKind, namespace, ref.Name}, optional: isTrue(ref.Optional)}, true
	}
	return sourceRef{}, false
}

func keyRef(namespace string, from *v1.EnvVarSource) (sourceRef, bool) {
	if from == nil {
		return sourceRef{}, false
	}
	if ref := from.ConfigMapKeyRef; ref != nil {
		return sourceRef{Source{ConfigMapKind, namespace, ref.Name}, ref.Key, isTrue(ref.Optional)}, true
	}
	if ref := from.SecretKeyRef; ref != nil {
		return sourceRef{Source{SecretKind, namespace, ref.Name}, ref.Key, isTrue(ref.Optional)}, true
	}
	return sourceRef{}, false
}

// envReader resolves one container's envFrom and env from sources that have been read.
type envReader struct {
	container *v1.Container
	namespace string
	downward  downwardAPI
	reads     map[Source]*sourceRead
	// fileKey is provider.EnvFacts.FileKey.
	fileKey func(context.Context, *v1.FileKeySelector) (string, bool, error)
}

func (r envReader) addTo(ctx context.Context, vars *variables) error {
	for i, from := range r.container.EnvFrom {
		ref, ok := wholeRef(r.namespace, from)
		if !ok {
			return fmt.Errorf("envFrom[%d] has no supported source", i)
		}
		data, err := r.data(ref)
		if err != nil {
			return err
		}
		for key, value := range data {
			vars.set(from.Prefix+key, value, from.SecretRef != nil)
		}
	}
	for _, variable := range r.container.Env {
		if variable.ValueFrom == nil {
			vars.set(variable.Name, podspec.Expand(variable.Value, vars.lookup), vars.refersToSecret(variable.Value))
			continue
		}
		value, present, err := r.valueFrom(ctx, variable)
		if err != nil {
			return err
		}
		fromFile := variable.ValueFrom.FileKeyRef != nil
		if fromFile {
			// A few bytes of the spec can ask for one large value again and again.
			vars.expanded += len(value)
		}
		if present {
			vars.set(variable.Name, value, fromFile || variable.ValueFrom.SecretKeyRef != nil)
		}
	}
	return nil
}

func (r envReader) valueFrom(ctx context.Context, variable v1.EnvVar) (value string, present bool, err error) {
	from := variable.ValueFrom
	if from.FieldRef != nil {
		value, err = r.downward.field(from.FieldRef.FieldPath)
		return value, true, err
	}
	if from.ResourceFieldRef != nil {
		value, err = r.downward.resource(from.ResourceFieldRef, r.container)
		return value, true, err
	}
	if from.FileKeyRef != nil && r.fileKey != nil {
		return r.fileKey(ctx, from.FileKeyRef)
	}
	ref, ok := keyRef(r.namespace, from)
	if !ok {
		return "", false, fmt.Errorf("environment variable %q has no supported source", variable.Name)
	}
	data, err := r.data(ref)
	if err != nil {
		return "", false, err
	}
	if value, present = data[ref.key]; !present && !ref.optional {
		r.reads[ref.source].blocking = true
		return "", false, fmt.Errorf("couldn't find key %s in %s", ref.key, ref.source)
	}
	return value, present, nil
}

// data is empty for an optional source that is missing.
func (r envReader) data(ref sourceRef) (map[string]string, error) {
	read := r.reads[ref.source]
	err := read.err
	if err == nil && !read.content.exists && !ref.optional {
		err = ref.source.notFound()
	}
	if err != nil {
		read.blocking = true
		return nil, err
	}
	return read.content.data, nil
}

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
		env.SecretArgument = slices.ContainsFunc(words, v.refersToSecret)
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
