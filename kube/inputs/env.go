package inputs

import (
	"context"
	"fmt"
	"sync"

	v1 "k8s.io/api/core/v1"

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
	vars := newVariables(facts.Vars, serviceVars)
	err = reader.addTo(vars)

	// A source is watched only while it keeps the container from starting.
	me := follower{pod: p, container: container.Name}
	for s, read := range reader.reads {
		if read.blocking {
			p.resolver.sources.follow(me, s, read.content)
		} else {
			p.resolver.sources.unfollow(me, s)
		}
	}
	if err != nil {
		return provider.Env{}, err
	}
	return vars.env(container)
}

// sourceRead is the outcome of reading one source.
type sourceRead struct {
	content *content
	err     error
	// blocking says that the container cannot start because of this source.
	blocking bool
}

// readSources reads, in parallel, each source that the container's environment names.
func (p *podInputs) readSources(ctx context.Context, namespace string, container *v1.Container) map[sourceKey]*sourceRead {
	reads := map[sourceKey]*sourceRead{}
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
		running.Go(func() { read.content, read.err = p.resolver.sources.readFresh(ctx, p, s) })
	}
	running.Wait()
	return reads
}

// sourceRef is a container's reference to a source, or to one key of it.
type sourceRef struct {
	source   sourceKey
	key      string
	optional bool
}

func wholeRef(namespace string, from v1.EnvFromSource) (sourceRef, bool) {
	if ref := from.ConfigMapRef; ref != nil {
		return sourceRef{source: sourceKey{configMapKind, namespace, ref.Name}, optional: isTrue(ref.Optional)}, true
	}
	if ref := from.SecretRef; ref != nil {
		return sourceRef{source: sourceKey{secretKind, namespace, ref.Name}, optional: isTrue(ref.Optional)}, true
	}
	return sourceRef{}, false
}

func keyRef(namespace string, from *v1.EnvVarSource) (sourceRef, bool) {
	if from == nil {
		return sourceRef{}, false
	}
	if ref := from.ConfigMapKeyRef; ref != nil {
		return sourceRef{sourceKey{configMapKind, namespace, ref.Name}, ref.Key, isTrue(ref.Optional)}, true
	}
	if ref := from.SecretKeyRef; ref != nil {
		return sourceRef{sourceKey{secretKind, namespace, ref.Name}, ref.Key, isTrue(ref.Optional)}, true
	}
	return sourceRef{}, false
}

// envReader resolves one container's envFrom and env from sources that have been read.
type envReader struct {
	container *v1.Container
	namespace string
	downward  downwardAPI
	reads     map[sourceKey]*sourceRead
}

func (r envReader) addTo(vars *variables) error {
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
		value, present, err := r.valueFrom(variable)
		if err != nil {
			return err
		}
		if present {
			vars.set(variable.Name, value, variable.ValueFrom.SecretKeyRef != nil)
		}
	}
	return nil
}

func (r envReader) valueFrom(variable v1.EnvVar) (value string, present bool, err error) {
	from := variable.ValueFrom
	if from.FieldRef != nil {
		value, err = r.downward.field(from.FieldRef.FieldPath)
		return value, true, err
	}
	if from.ResourceFieldRef != nil {
		value, err = r.downward.resource(from.ResourceFieldRef, r.container)
		return value, true, err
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
