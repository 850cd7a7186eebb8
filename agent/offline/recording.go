package offline

import (
	"context"
	"encoding/json"
	"maps"
	"reflect"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/agent/config"
	"github.com/vkubelet/vkubelet/kube/inputs"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
)

// writeTimeout is how long a pod's first container waits for the pod's files.
const writeTimeout = 5 * time.Second

// Recording returns the resolver's inputs, and keeps on disk what their pods would need offline.
// Call it once. Nothing is written before the first For, by when the resolver must have synced.
func (s *Store) Recording(resolver *inputs.Resolver) Inputs {
	if s.policy == config.OfflineNone {
		return resolver
	}
	r := &recording{store: s, resolver: resolver}
	resolver.SetRecorder(inputs.Recorder{SourceChanged: r.sourceChanged, ClaimRead: r.claimRead, ServicesChanged: r.servicesChanged})
	return r
}

// recording saves only what the resolver has read, so a file stays as it is for as long as the API server is away.
type recording struct {
	store    *Store
	resolver *inputs.Resolver
	// direct is the last ClusterServices.Direct that was saved.
	direct atomic.Bool
}

func (r *recording) Services() []*v1.Service { return r.resolver.Services() }

func (r *recording) For(pod *v1.Pod) provider.Inputs {
	in := r.resolver.For(pod)
	if r.savePod(pod) {
		for source := range r.store.sourcesOf(pod) {
			r.resolver.Record(pod.UID, source)
		}
	}
	return recordedInputs{Inputs: in, recording: r, uid: pod.UID}
}

// savePod reports whether the pod is new to the recording, or has changed.
func (r *recording) savePod(pod *v1.Pod) bool {
	s := r.store
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.files[clusterFile].current {
		s.save(clusterFile, r.cluster)
	}
	if podspec.IsStatic(pod) {
		return false
	}
	if state := s.pods[pod.UID]; state != nil && state.recording && reflect.DeepEqual(trimPod(state.pod), trimPod(pod)) {
		state.pod = pod
		return false
	}
	s.setPod(pod.UID, pod).recording = true
	s.save(podFile(pod.UID), func() (record, error) { return record{Pod: trimPod(pod)}, nil })
	if file := s.files[servicesFile(pod.Namespace)]; file != nil && !file.current {
		r.saveServices(pod.Namespace)
	}
	return true
}

// Release ends the pod's watches first. A pod that comes meanwhile thus either finds a shared
// object's file still kept, or is the first to have the object recorded and gets its content.
func (r *recording) Release(uid types.UID) {
	r.resolver.Release(uid)
	r.store.mu.Lock()
	defer r.store.mu.Unlock()
	r.store.forget(uid)
}

func (r *recording) sourceChanged(source inputs.Source, content *inputs.Content) {
	r.store.mu.Lock()
	defer r.store.mu.Unlock()
	r.store.save(sourceFile(source), func() (saved record, err error) {
		saved.Source = source.String()
		if source.Kind == inputs.ConfigMapKind {
			saved.ConfigMap = content.ConfigMap(source)
		} else if secret := content.Secret(source); secret != nil {
			saved.secret, err = json.Marshal(secret)
		}
		saved.Absent = saved.ConfigMap == nil && saved.secret == nil
		return saved, err
	})
}

func (r *recording) claimRead(source inputs.Source, binding inputs.Binding) {
	r.store.mu.Lock()
	defer r.store.mu.Unlock()
	r.store.save(sourceFile(source), func() (record, error) {
		return record{Source: source.String(), Binding: trimBinding(binding)}, nil
	})
}

// servicesChanged leaves alone the files that no For has saved, as the first list may be incomplete.
func (r *recording) servicesChanged(namespace string) {
	s := r.store
	s.mu.Lock()
	defer s.mu.Unlock()
	if file := s.files[servicesFile(namespace)]; file != nil && file.current {
		r.saveServices(namespace)
	}
	if (namespace == metav1.NamespaceDefault || namespace == metav1.NamespaceSystem) && s.files[clusterFile].current {
		s.save(clusterFile, r.cluster)
	}
}

// saveServices needs the store's lock.
func (r *recording) saveServices(namespace string) {
	r.store.save(servicesFile(namespace), func() (record, error) {
		saved := record{Services: []*v1.Service{}}
		for _, service := range r.resolver.ServicesIn(namespace) {
			saved.Services = append(saved.Services, trimService(service))
		}
		return saved, nil
	})
}

func (r *recording) cluster() (record, error) {
	shared, err := r.resolver.ClusterServices()
	r.direct.Store(shared.Direct)
	if shared.API != nil {
		shared.API = trimService(shared.API)
	}
	return record{Cluster: new(clusterRecord(shared))}, err
}

// recordedInputs are one pod's.
type recordedInputs struct {
	provider.Inputs
	recording *recording
	uid       types.UID
}

// Env holds back the first container of a pod that would come back until the pod's files are on disk.
func (in recordedInputs) Env(ctx context.Context, container *v1.Container, facts provider.EnvFacts) (provider.Env, error) {
	env, err := in.Inputs.Env(ctx, container, facts)
	if err != nil {
		return env, err
	}
	shared, _ := in.recording.resolver.ClusterServices() // Env has just had it with no error.
	s := in.recording.store
	s.mu.Lock()
	// ReachesClusterIPs changes with no notification, so it is checked here.
	if shared.Direct != in.recording.direct.Load() {
		s.save(clusterFile, in.recording.cluster)
	}
	state := s.pods[in.uid]
	var names []fileName
	if state != nil && !state.awaited && s.whyRuledOut(state.pod, s.node) == nil {
		names = neededFiles(state.pod)
	}
	s.mu.Unlock()
	if names == nil {
		return env, nil
	}

	if !s.await(ctx, names) && ctx.Err() == nil {
		s.log.Warn("starting a pod before all that it needs offline is on disk", "uid", in.uid)
	}
	s.mu.Lock()
	state.awaited = ctx.Err() == nil
	s.mu.Unlock()
	return env, ctx.Err()
}

// neededFiles are those without which the pod is held.
func neededFiles(pod *v1.Pod) []fileName {
	names := []fileName{podFile(pod.UID), clusterFile}
	if inputs.HasServiceLinks(pod) {
		names = append(names, servicesFile(pod.Namespace))
	}
	for _, ref := range inputs.References(pod) {
		if ref.Needed {
			names = append(names, sourceFile(ref.Source))
		}
	}
	return names
}

// await waits until each file is written or has failed, and reports whether that took less than writeTimeout.
func (s *Store) await(ctx context.Context, names []fileName) bool {
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	// Later saves are not waited for, or a storm of them would hold up the pod.
	waiting := map[*fileState]int{}
	s.mu.Lock()
	for _, name := range names {
		if file := s.files[name]; file != nil {
			waiting[file] = file.saves
		}
	}
	s.mu.Unlock()
	for {
		s.mu.Lock()
		maps.DeleteFunc(waiting, (*fileState).settled)
		for file := range waiting {
			file.urgent = true
		}
		progress := s.progress
		s.mu.Unlock()
		if len(waiting) == 0 {
			return true
		}
		s.wake.Notify()
		select {
		case <-progress:
		case <-ctx.Done():
			return false
		}
	}
}
