package admission

import (
	"fmt"
	"slices"

	batchv1 "k8s.io/api/batch/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/json"

	"github.com/vkubelet/vkubelet/provider/podspec"
)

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
