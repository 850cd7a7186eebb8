package static

import (
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kjson "sigs.k8s.io/json"

	"github.com/vkubelet/vkubelet/provider/podspec"
)

// manifest is a file that holds a valid pod.
type manifest struct {
	path string
	pod  *v1.Pod
	// json parses to the same pod.
	json []byte
	// warnings name what the pod runs without.
	warnings []string
	// seen is when a file first asked for this pod.
	seen time.Time
}

func (m *manifest) key() string { return m.pod.Namespace + "/" + m.pod.Name }

func (m *manifest) setSeen(seen time.Time) {
	if m.seen.Equal(seen) {
		return
	}
	m.seen = seen
	m.pod.CreationTimestamp = metav1.NewTime(seen.Truncate(time.Second).Local())
	m.pod.Annotations[podspec.SeenAnnotation] = seen.UTC().Format(time.RFC3339Nano)
}

// parse turns a file's content into the pod that this node runs for it.
func parse(content []byte, nodeName string) (*manifest, error) {
	doc, warnings, err := decodeDocument(content)
	if err != nil {
		return nil, err
	}
	if doc["apiVersion"] != "v1" || doc["kind"] != "Pod" {
		return nil, errors.New("it is not a Pod: apiVersion must be v1, and kind must be Pod")
	}
	warnings = append(warnings, dropAssignedFields(doc, nodeName)...)

	var schema schemaCheck
	schema.check(doc, reflect.TypeFor[v1.Pod](), nil)
	if schema.values > maxValues {
		return nil, fmt.Errorf("it holds more than %d values", maxValues)
	}
	if len(schema.errors) > 0 {
		return nil, errors.New(summarize(append(schema.errors, schema.unknown...)))
	}
	m := &manifest{pod: &v1.Pod{}, warnings: append(warnings, schema.unknown...)}
	if m.json, err = json.Marshal(doc); err != nil {
		return nil, err
	}
	if err := kjson.UnmarshalCaseSensitivePreserveInts(m.json, m.pod); err != nil {
		return nil, err
	}
	if m.pod.Name == "" {
		return nil, errors.New(summarize(append([]string{"metadata.name: Required value"}, schema.unknown...)))
	}

	setDefaults(m.pod)
	m.pod.UID = uidOf(doc, nodeName)
	bind(m.pod, nodeName)
	if invalid := validate(m.pod); len(invalid) > 0 {
		// A misspelt field is often the cause.
		return nil, errors.New(summarize(append(invalid, schema.unknown...)))
	}
	m.pod.Status = v1.PodStatus{Phase: v1.PodPending, QOSClass: podspec.QOSClass(m.pod)}
	return m, nil
}

// dropAssignedFields removes what the cluster or the node gives a pod, as in the output of
// kubectl get. The lists are part of a pod's UID: a change to them restarts the pods that it affects.
func dropAssignedFields(doc document, nodeName string) (warnings []string) {
	drop := func(from document, prefix string, keys ...string) {
		for _, key := range keys {
			inner, isObject := from[key].(document)
			if isEmpty := from[key] == nil || isObject && len(inner) == 0; !isEmpty {
				warnings = append(warnings, fmt.Sprintf("%s%s: not a manifest's to set", prefix, key))
			}
			delete(from, key)
		}
	}
	metadata, _ := doc["metadata"].(document)
	annotations, _ := metadata["annotations"].(document)
	spec, _ := doc["spec"].(document)

	drop(doc, "", "status")
	drop(metadata, "metadata.", "uid", "resourceVersion", "generation", "selfLink", "creationTimestamp",
		"deletionTimestamp", "deletionGracePeriodSeconds", "ownerReferences", "finalizers", "managedFields")
	drop(annotations, "metadata.annotations.",
		podspec.SourceAnnotation, podspec.HashAnnotation, podspec.SeenAnnotation, v1.MirrorPodAnnotationKey)
	if annotations != nil && len(annotations) == 0 {
		delete(metadata, "annotations")
	}
	if spec["nodeName"] == nodeName {
		delete(spec, "nodeName")
	}
	drop(spec, "spec.", "nodeName")
	return warnings
}

func podName(name, nodeName string) string { return name + "-" + strings.ToLower(nodeName) }

// bind makes the pod a static pod of the node.
func bind(pod *v1.Pod, nodeName string) {
	pod.TypeMeta = metav1.TypeMeta{} // A watch's pods have none.
	pod.Name = podName(pod.Name, nodeName)
	pod.Spec.NodeName = nodeName
	metav1.SetMetaDataAnnotation(&pod.ObjectMeta, podspec.SourceAnnotation, podspec.SourceFile)
	metav1.SetMetaDataAnnotation(&pod.ObjectMeta, podspec.HashAnnotation, string(pod.UID))

	// No taint evicts a static pod.
	always := v1.Toleration{Operator: v1.TolerationOpExists, Effect: v1.TaintEffectNoExecute}
	pod.Spec.Tolerations = slices.DeleteFunc(pod.Spec.Tolerations, func(t v1.Toleration) bool { return always.MatchToleration(&t) })
	pod.Spec.Tolerations = append(pod.Spec.Tolerations, always)
}
