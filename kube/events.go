package kube

import (
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes/scheme"
	typedv1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/record"

	"github.com/vkubelet/vkubelet/provider"
)

// Events writes Kubernetes events in the background, for any number of nodes. It
// merges repeats and drops what the API server cannot take, as the kubelet does.
type Events struct {
	broadcaster record.EventBroadcaster
}

// NewEvents starts the writer.
func NewEvents(client typedv1.EventsGetter) *Events {
	broadcaster := record.NewBroadcaster()
	broadcaster.StartRecordingToSink(&typedv1.EventSinkImpl{Interface: client.Events("")})
	return &Events{broadcaster}
}

// Close stops the writer without waiting for the API server.
func (e *Events) Close() { e.broadcaster.Shutdown() }

// Recorder returns a recorder whose events come from the named node's kubelet.
func (e *Events) Recorder(nodeName string) *Recorder {
	source := v1.EventSource{Component: "kubelet", Host: nodeName}
	return &Recorder{nodeName, e.broadcaster.NewRecorder(scheme.Scheme, source)}
}

// GatewayRecorder returns a recorder whose events come from the gateway, which runs on the named node.
func (e *Events) GatewayRecorder(nodeName string) *Recorder {
	source := v1.EventSource{Component: "vkubelet-gateway", Host: nodeName}
	return &Recorder{nodeName, e.broadcaster.NewRecorder(scheme.Scheme, source)}
}

// Recorder records one node's events. Its methods never block.
type Recorder struct {
	nodeName string
	recorder record.EventRecorder
}

// Pod records an event about a pod or one of its containers.
func (r *Recorder) Pod(event provider.Event) {
	pod := event.Pod
	if pod.Name == "" {
		return // it left the API server unseen, and only its UID is known
	}
	ref := &v1.ObjectReference{
		APIVersion: "v1", Kind: "Pod",
		Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID, ResourceVersion: pod.ResourceVersion,
		FieldPath: fieldPath(pod, event.Container),
	}
	eventType := v1.EventTypeNormal
	if event.Warning {
		eventType = v1.EventTypeWarning
	}
	r.recorder.Event(ref, eventType, event.Reason, event.Message)
}

// Node records an event about the Node.
func (r *Recorder) Node(eventType, reason, message string) {
	// `kubectl describe node` looks for the kubelet's events under the name as UID.
	ref := &v1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: r.nodeName, UID: types.UID(r.nodeName)}
	r.recorder.Event(ref, eventType, reason, message)
}

// Service records an event about a Service.
func (r *Recorder) Service(service *v1.Service, eventType, reason, message string) {
	ref := &v1.ObjectReference{APIVersion: "v1", Kind: "Service", Namespace: service.Namespace, Name: service.Name, UID: service.UID}
	r.recorder.Event(ref, eventType, reason, message)
}

func fieldPath(pod *v1.Pod, container string) string {
	switch {
	case container == "":
		return ""
	case slices.ContainsFunc(pod.Spec.InitContainers, func(c v1.Container) bool { return c.Name == container }):
		return "spec.initContainers{" + container + "}"
	case slices.ContainsFunc(pod.Spec.EphemeralContainers, func(c v1.EphemeralContainer) bool { return c.Name == container }):
		return "spec.ephemeralContainers{" + container + "}"
	}
	return "spec.containers{" + container + "}"
}
