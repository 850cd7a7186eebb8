package admission

import (
	"errors"
	"fmt"
	"net/http"
	"reflect"
	"slices"

	admissionv1 "k8s.io/api/admission/v1"
	batchv1 "k8s.io/api/batch/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/json"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/kube/webhook"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
)

// Reviewer gives Check's verdict on a pod or workload before the API server stores it.
type Reviewer struct {
	NodeNames sets.Set[string]
	// Node returns one of the named Nodes, and never nil.
	Node     func(name string) *v1.Node
	Provider string
	Backend  Checker
	// Namespace, if set, is the only one that the agent serves.
	Namespace string
	// Trim, if set, drops from a pod what the node never sees of it.
	Trim func(*v1.Pod)
}

// verdict has no message if there is nothing to say, and is a warning unless it denies.
type verdict struct {
	message string
	denies  bool
}

// Review returns an error if the request is malformed.
func (r *Reviewer) Review(request *admissionv1.AdmissionRequest) (*admissionv1.AdmissionResponse, error) {
	v, err := r.review(request)
	if err != nil {
		return nil, err
	}
	response := &admissionv1.AdmissionResponse{UID: request.UID, Allowed: !v.denies}
	if v.denies {
		response.Result = &metav1.Status{Code: http.StatusForbidden, Reason: metav1.StatusReasonForbidden, Message: v.message}
	} else if v.message != "" {
		response.Warnings = []string{v.message}
	}
	return response, nil
}

func (r *Reviewer) review(request *admissionv1.AdmissionRequest) (verdict, error) {
	updates := request.Operation == admissionv1.Update
	if !updates && request.Operation != admissionv1.Create || r.Namespace != "" && request.Namespace != r.Namespace {
		return verdict{}, nil
	}
	now, err := decodeWorkload(request.Kind, request.Object.Raw)
	if err != nil {
		return verdict{}, fmt.Errorf("request.object: %w", err)
	}
	var before *workload
	if updates {
		if before, err = decodeWorkload(request.Kind, request.OldObject.Raw); err != nil {
			return verdict{}, fmt.Errorf("request.oldObject: %w", err)
		}
	}

	switch _, probes := now.Annotations[webhook.ProbeAnnotation]; {
	case probes && ptr.Deref(request.DryRun, false):
		return verdict{message: webhook.ProbeAnswer, denies: true}, nil
	case updates && request.Kind.Kind == "Pod":
		return r.decide(now, func(pod *v1.Pod, _ string) error { return r.checkAdded(pod, before.pod) }), nil
	case !now.isWrittenByUser(), updates && reflect.DeepEqual(now.pod, before.pod):
		return verdict{}, nil
	}
	v := r.decide(now, r.check)
	// A workload that could not run loses nothing by a change, which may be one step of its repair.
	v.denies = v.denies && (!updates || !r.decide(before, r.check).denies)
	return v, nil
}

func (r *Reviewer) check(pod *v1.Pod, os string) error {
	if r.Trim != nil {
		r.Trim(pod)
	}
	return Check(pod, os, r.Backend)
}

// checkAdded looks at new ephemeral containers alone, as those that a pod has cannot be removed.
func (r *Reviewer) checkAdded(pod, before *v1.Pod) error {
	backend, ok := r.Backend.(provider.EphemeralChecker)
	if !ok {
		return nil
	}
	for i, container := range pod.Spec.EphemeralContainers {
		if slices.ContainsFunc(before.Spec.EphemeralContainers, func(old v1.EphemeralContainer) bool { return old.Name == container.Name }) {
			continue
		}
		if err := backend.CheckEphemeral(pod, i); err != nil {
			return err
		}
	}
	return nil
}

func (r *Reviewer) decide(w *workload, check func(pod *v1.Pod, os string) error) verdict {
	pinned, node := r.pinningOf(w.pod)
	if pinned == unpinned {
		return verdict{}
	}
	if countParts(w.pod) > maxParts {
		return verdict{message: fmt.Sprintf("node %s checks a pod with over %d containers, volumes and mounts only when it arrives", node.Name, maxParts)}
	}
	rejection, refused := errors.AsType[*provider.Rejection](check(w.pod, OS(node)))
	if !refused || pinned == toOtherNodesOfProvider && rejection.Local {
		return verdict{}
	}
	v := verdict{message: fmt.Sprintf("node %s (%s provider) cannot run this", node.Name, r.Provider), denies: true}
	switch {
	case pinned == toNode:
	case rejection.Local:
		v.message, v.denies = v.message+", though another such node might", false
	default:
		v.message = fmt.Sprintf("no node of the %s provider can run this, says %s", r.Provider, node.Name)
	}
	v.message += fmt.Sprintf(": %.4000s", rejection.Message)
	if w.pathHint != "" {
		v.message += fmt.Sprintf(" (%.1000s)", w.pathHint)
	}
	return v
}

// workload is a pod, or an object that has a template for pods.
type workload struct {
	metav1.ObjectMeta
	// pod lacks what is added to a template's pods when they are created, such as
	// their names and the token's volume. No check refuses a pod for lack of those.
	pod *v1.Pod
	// pathHint explains how the paths in a refusal map to the object's own.
	pathHint string
}

// templateOwner has the fields that matter here, of all the kinds with a pod template.
type templateOwner struct {
	Metadata metav1.ObjectMeta `json:"metadata"`
	Spec     struct {
		Template             v1.PodTemplateSpec         `json:"template"`
		JobTemplate          batchv1.JobTemplateSpec    `json:"jobTemplate"`
		ServiceName          string                     `json:"serviceName"`
		VolumeClaimTemplates []v1.PersistentVolumeClaim `json:"volumeClaimTemplates"`
	} `json:"spec"`
}

// escapeHugeNumbers escapes a digit of each number that, as a resource.Quantity, would take
// minutes to parse. A Quantity does not decode escapes, and so fails at once, while
// text that only looks like one, such as a commit hash, decodes as it would have.
func escapeHugeNumbers(raw []byte) []byte {
	const mostDigits, mostInExponent = 999, 3
	escaped, digitsLeft := make([]byte, 0, len(raw)), mostDigits
	for _, b := range raw {
		switch {
		case b == 'e', b == 'E':
			digitsLeft = mostInExponent
		case b == '+', b == '-':
		case b < '0', b > '9':
			digitsLeft = mostDigits
		case digitsLeft > 0:
			digitsLeft--
		default:
			escaped, digitsLeft = append(escaped, `\u003`...), mostDigits
		}
		escaped = append(escaped, b)
	}
	return escaped
}

func decodeWorkload(kind metav1.GroupVersionKind, raw []byte) (*workload, error) {
	raw = escapeHugeNumbers(raw)
	switch kind.Group + "/" + kind.Version + " " + kind.Kind {
	case "/v1 Pod":
		var pod v1.Pod
		err := json.Unmarshal(raw, &pod)
		return &workload{ObjectMeta: pod.ObjectMeta, pod: &pod}, err
	case "/v1 ReplicationController", "apps/v1 Deployment", "apps/v1 ReplicaSet", "apps/v1 DaemonSet", "apps/v1 StatefulSet", "batch/v1 Job", "batch/v1 CronJob":
		var owner templateOwner
		err := json.Unmarshal(raw, &owner)
		return owner.workload(kind.Kind), err
	}
	return nil, fmt.Errorf("the kind %.100q is neither a pod nor a workload", kind.String())
}

func (o *templateOwner) workload(kind string) *workload {
	template, path := o.Spec.Template, "spec.template"
	if kind == "CronJob" {
		template, path = o.Spec.JobTemplate.Spec.Template, "spec.jobTemplate.spec.template"
	}
	w := &workload{ObjectMeta: o.Metadata, pod: &v1.Pod{ObjectMeta: template.ObjectMeta, Spec: template.Spec}, pathHint: "paths are within " + path}
	if kind != "StatefulSet" {
		return w
	}
	// A StatefulSet adds these to each pod. Unlike its controller, this keeps the template's volumes at their indexes.
	spec, claims := &w.pod.Spec, o.Spec.VolumeClaimTemplates
	spec.Subdomain = o.Spec.ServiceName
	for i, claim := range claims[:min(len(claims), maxParts+1)] {
		at := slices.IndexFunc(spec.Volumes, func(volume v1.Volume) bool { return volume.Name == claim.Name })
		if at < 0 {
			at = len(spec.Volumes)
			spec.Volumes = append(spec.Volumes, v1.Volume{Name: claim.Name})
		}
		spec.Volumes[at].VolumeSource = v1.VolumeSource{PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{ClaimName: claim.Name}}
		w.pathHint += fmt.Sprintf(", and spec.volumes[%d] stands for volumeClaimTemplates[%d]", at, i)
	}
	return w
}

// isWrittenByUser reports whether someone is there to read a refusal. A controller would
// only try again, and meanwhile neglect its other pods.
func (w *workload) isWrittenByUser() bool {
	_, mirror := w.Annotations[v1.MirrorPodAnnotationKey]
	return !mirror && w.DeletionTimestamp == nil && metav1.GetControllerOfNoCopy(w) == nil
}

// maxParts bounds the work of checks that compare a pod's parts with each other.
const maxParts = 500

func countParts(pod *v1.Pod) int {
	count := len(pod.Spec.Volumes)
	for _, container := range podspec.Containers(pod) {
		count += 1 + len(container.VolumeMounts)
	}
	return count
}
