package admission

import (
	"cmp"
	"fmt"
	"strings"
	"testing"

	admissionv1 "k8s.io/api/admission/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/yaml"

	"github.com/vkubelet/vkubelet/kube/node"
	"github.com/vkubelet/vkubelet/kube/webhook"
	"github.com/vkubelet/vkubelet/provider/cluster"
	"github.com/vkubelet/vkubelet/provider/mock"
)

const (
	// No node of the cluster provider takes a claim, and hostPID is up to each node's settings.
	claim, hostPID = "volumes: [{name: data, persistentVolumeClaim: {claimName: c}}]", "hostPID: true"
	byName         = "nodeName: here"
	byProvider     = "nodeSelector: {virtual-kubelet.io/provider: cluster}"

	passes, warns, denies = "passes", "warns", "denies"
)

// newReviewer serves the nodes here and next, which is in another zone.
func newReviewer() *Reviewer {
	return &Reviewer{
		NodeNames: sets.New("here", "next"), Provider: "cluster", Backend: &cluster.Settings{},
		Node: func(name string) *v1.Node {
			return &v1.Node{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{
				v1.LabelHostname: name, v1.LabelOSStable: "linux", node.ProviderLabel: "cluster", "zone": name + "-zone",
			}}}
		},
	}
}

// requestFor takes objects in YAML; an old one makes it an update.
func requestFor(t *testing.T, kind, object, old string) *admissionv1.AdmissionRequest {
	t.Helper()
	group, name, _ := strings.Cut(kind, "/")
	request := &admissionv1.AdmissionRequest{
		UID: "1", Namespace: "ours", Operation: admissionv1.Create, Kind: metav1.GroupVersionKind{Group: group, Version: "v1", Kind: name},
	}
	toJSON := func(text string) []byte {
		raw, err := yaml.ToJSON([]byte("---\n{" + text + "}"))
		if err != nil {
			t.Fatalf("%s: %v", text, err)
		}
		return raw
	}
	request.Object.Raw = toJSON(object)
	if old != "" {
		request.Operation, request.OldObject.Raw = admissionv1.Update, toJSON(old)
	}
	return request
}

func outcomeOf(t *testing.T, r *Reviewer, request *admissionv1.AdmissionRequest) (outcome, message string) {
	t.Helper()
	response, err := r.Review(request)
	switch {
	case err != nil:
		t.Fatalf("%s: %v", request.Object.Raw, err)
	case !response.Allowed:
		return denies, response.Result.Message
	case len(response.Warnings) > 0:
		return warns, response.Warnings[0]
	}
	return passes, ""
}

func spec(fields ...string) string { return "spec: {" + strings.Join(fields, ", ") + "}" }

func template(fields ...string) string { return "template: {" + spec(fields...) + "}" }

func TestOnlyWhatCanRunNowhereElseIsPinned(t *testing.T) {
	terms := func(terms ...string) string {
		return "affinity: {nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution: {nodeSelectorTerms: [" + strings.Join(terms, ", ") + "]}}}"
	}
	label := func(key, operator, values string) string {
		return fmt.Sprintf("{matchExpressions: [{key: %s, operator: %s, values: [%s]}]}", key, operator, values)
	}
	named := func(operator, name string) string {
		return strings.Replace(label("metadata.name", operator, name), "matchExpressions", "matchFields", 1)
	}
	here, ours := label(v1.LabelHostname, "In", "here"), label(node.ProviderLabel, "In", "cluster")
	for placement, want := range map[string]pinning{
		byName:                                 toNode,
		byName + ", nodeSelector: {zone: far}": toNode,
		"nodeSelector: {kubernetes.io/hostname: here}": toNode,
		terms(here):                      toNode,
		terms(named("In", "here"), here): toNode,
		terms(label(v1.LabelHostname, "In", "here,next")): toNode,
		terms(here) + ", " + byProvider:                   toNode,

		byProvider:        toProvider,
		terms(ours):       toProvider,
		terms(here, ours): toProvider,
		terms(label("zone", "In", "next-zone")) + ", " + byProvider: toProvider,

		"nodeSelector: {virtual-kubelet.io/provider: cluster, kubernetes.io/os: darwin}": toOtherNodesOfProvider,
		terms(label("zone", "In", "far")) + ", " + byProvider:                            toOtherNodesOfProvider,

		terms(label(v1.LabelHostname, "In", "there")) + ", " + byProvider: unpinned,
		"hostname: here":                                       unpinned,
		"nodeName: there, " + byProvider:                       unpinned,
		"nodeSelector: {zone: here-zone}":                      unpinned,
		"nodeSelector: {virtual-kubelet.io/provider: process}": unpinned,
		"nodeSelector: {virtual-kubelet.io/provider: cluster, kubernetes.io/hostname: there}":                                    unpinned,
		"nodeSelector: {kubernetes.io/hostname: here, zone: next-zone}":                                                          unpinned,
		"tolerations: [{key: virtual-kubelet.io/provider, value: cluster}]":                                                      unpinned,
		"affinity: {nodeAffinity: {preferredDuringSchedulingIgnoredDuringExecution: [{weight: 100, preference: " + here + "}]}}": unpinned,
		terms():                                  unpinned,
		terms(here, label("zone", "Exists", "")): unpinned,
		terms(label(node.ProviderLabel, "In", "cluster,process")): unpinned,
		terms(label(node.ProviderLabel, "Exists", "")):            unpinned,
		terms(label(node.ProviderLabel, "In", "")):                unpinned,
		terms(label(v1.LabelHostname, "In", "here,there")):        unpinned,
		terms(label(v1.LabelHostname, "NotIn", "next")):           unpinned,
		terms(named("NotIn", "next")):                             unpinned,
		terms(named("In", "there")) + ", " + byProvider:           unpinned,
	} {
		// The two faults together tell the four apart.
		for fault, outcomes := range map[string][4]string{claim: {passes, denies, denies, denies}, hostPID: {passes, passes, warns, denies}} {
			if got, _ := outcomeOf(t, newReviewer(), requestFor(t, "/Pod", spec(placement, fault), "")); got != outcomes[want] {
				t.Errorf("%s, with %s: it %s, want it %s", placement, fault, got, outcomes[want])
			}
		}
	}
}

func TestEachKindIsRefusedInTheNodesWords(t *testing.T) {
	words := Check(&v1.Pod{Spec: v1.PodSpec{Volumes: []v1.Volume{{
		VolumeSource: v1.VolumeSource{PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{}},
	}}}}, "linux", &cluster.Settings{}).Error()
	const inTemplate = " (paths are within spec.template)"
	for _, c := range []struct{ kind, shape, legend string }{
		{"/Pod", "%s", ""},
		{"/ReplicationController", "", inTemplate},
		{"apps/Deployment", "", inTemplate},
		{"apps/ReplicaSet", "", inTemplate},
		{"apps/StatefulSet", "", inTemplate},
		{"apps/DaemonSet", "", inTemplate},
		{"batch/Job", "", inTemplate},
		{"batch/CronJob", "spec: {jobTemplate: {spec: {template: {%s}}}}", " (paths are within spec.jobTemplate.spec.template)"},
	} {
		shape := cmp.Or(c.shape, "spec: {template: {%s}}")
		outcome, message := outcomeOf(t, newReviewer(), requestFor(t, c.kind, fmt.Sprintf(shape, spec(byName, claim)), ""))
		if want := "node here (cluster provider) cannot run this: " + words + c.legend; outcome != denies || message != want {
			t.Errorf("%s: it %s with %q, want %q", c.kind, outcome, message, want)
		}
		for _, sound := range []string{"", fmt.Sprintf(shape, spec(byName, "containers: [{name: a}]"))} {
			if outcome, message := outcomeOf(t, newReviewer(), requestFor(t, c.kind, sound, "")); outcome != passes {
				t.Errorf("%s {%s}: it %s with %q", c.kind, sound, outcome, message)
			}
		}
	}
}

func TestOnlyAUsersNewIntentIsDenied(t *testing.T) {
	sound, broken := spec(template(byName)), spec(template(byName, claim))
	const claims = "volumeClaimTemplates: [{metadata: {name: data}}]"
	for _, c := range []struct{ name, kind, object, old, want, part string }{
		{"a controller's", "/Pod", "metadata: {ownerReferences: [{controller: true}]}, " + spec(byName, claim), "", passes, ""},
		{"merely owned", "/Pod", "metadata: {ownerReferences: [{kind: ConfigMap}]}, " + spec(byName, claim), "", denies, ""},
		{"mirror", "/Pod", "metadata: {annotations: {kubernetes.io/config.mirror: a}}, " + spec(byName, claim), "", passes, ""},
		{"scaled", "", spec("replicas: 0", template(byName, claim)), broken, passes, ""},
		{"labelled", "", "metadata: {labels: {a: b}, finalizers: [c]}, " + broken, broken, passes, ""},
		{"being deleted", "", "metadata: {deletionTimestamp: '2026-01-01T00:00:00Z'}, " + broken, sound, passes, ""},
		{"broken by the update", "", broken, sound, denies, ""},
		{"pinned by the update", "", broken, spec(template(claim)), denies, ""},
		{"half mended", "", broken, spec(template(byName, claim, hostPID)), warns, "persistentVolumeClaim"},
		{"mended", "", sound, broken, passes, ""},
		{"from doubtful to broken", "", spec(template(byProvider, claim)), spec(template(byProvider, hostPID)), denies, "no node of the cluster provider"},
		{"both kinds of fault", "/Pod", spec(byProvider, hostPID, claim), "", denies, "hostPID"},
		{"another OS, of the provider", "/Pod", spec(byProvider, "os: {name: windows}"), "", warns, "another such node might"},
		{"another OS, by a template's label", "", spec("template: {metadata: {labels: {kubernetes.io/os: windows}}, " + spec(byName) + "}"), "", denies, "label"},
		{"a claim template", "apps/StatefulSet", spec(claims, template(byName, "volumes: [{name: a, emptyDir: {}}]")), "", denies,
			"spec.volumes[1] stands for volumeClaimTemplates[0]"},
		{"a claim template over a volume", "apps/StatefulSet", spec(claims, template(byName, "volumes: [{name: data, emptyDir: {}}]")), "", denies,
			"spec.volumes[0].persistentVolumeClaim"},
		{"a subdomain that the set drops", "apps/StatefulSet", spec(template(byName, "setHostnameAsFQDN: true, subdomain: a")), "", passes, ""},
		{"a subdomain that the set gives", "apps/StatefulSet", spec("serviceName: a", template(byName, "setHostnameAsFQDN: true")), "", denies, "FQDN"},
		{"too many parts", "/Pod", spec(byName, claim, "containers: ["+strings.Repeat("{},", maxParts)+"]"), "", warns, "over 500"},
		{"a commit hash", "/Pod", "metadata: {labels: {commit: '3e4567890123'}}, " + spec(byName, claim), "", denies, ""},
		{"a probe that would be stored", "/Pod", "metadata: {annotations: {" + webhook.ProbeAnnotation + ": a}}, " + spec(byName), "", passes, ""},
	} {
		outcome, message := outcomeOf(t, newReviewer(), requestFor(t, cmp.Or(c.kind, "apps/Deployment"), c.object, c.old))
		if outcome != c.want || !strings.Contains(message, c.part) {
			t.Errorf("%s: it %s with %q, want it %s with %q", c.name, outcome, message, c.want, c.part)
		}
	}
}

func TestReviewSeesWhatTheNodeWould(t *testing.T) {
	request := requestFor(t, "/Pod", spec(byName, "volumes: [{projected: {sources: [{podCertificate: {}}]}}]"), "")
	for want, change := range map[string]func(*Reviewer){
		denies + " in its namespace":      func(r *Reviewer) { r.Namespace = "ours" },
		passes + " in another":            func(r *Reviewer) { r.Namespace = "theirs" },
		passes + " what the node ignores": func(r *Reviewer) { r.Trim = mock.Trim },
	} {
		r := newReviewer()
		change(r)
		if got, _ := outcomeOf(t, r, request); !strings.HasPrefix(want, got) {
			t.Errorf("it %s, want it %s", got, want)
		}
	}
}

// picky refuses the ephemeral containers that the cluster provider would.
type picky struct{ *cluster.Settings }

func (p picky) CheckEphemeral(pod *v1.Pod, index int) error {
	return p.Check(&v1.Pod{Spec: v1.PodSpec{EphemeralContainers: pod.Spec.EphemeralContainers[index : index+1]}})
}

func TestOnlyANewEphemeralContainerIsJudged(t *testing.T) {
	const privileged = "{name: root, securityContext: {privileged: true}}"
	with := func(containers string) string {
		return "metadata: {ownerReferences: [{controller: true}]}, " + spec(byName, "ephemeralContainers: ["+containers+"]")
	}
	r := newReviewer()
	r.Backend = picky{&cluster.Settings{}}
	for _, c := range []struct{ before, after, want string }{
		{"", privileged, denies},
		{"{name: a}", "{name: a}, " + privileged, denies},
		{privileged, privileged + ", {name: a}", passes},
	} {
		if got, _ := outcomeOf(t, r, requestFor(t, "/Pod", with(c.after), with(c.before))); got != c.want {
			t.Errorf("from [%s] to [%s]: it %s, want it %s", c.before, c.after, got, c.want)
		}
	}
}

func TestVastQuantitiesAreNotWorkedOut(t *testing.T) {
	for _, quantity := range []string{
		`"1e-999999999"`, `1E-999999999`, `" 1e-999999999` + "\u00a0" + `"`, `"1e3294967295"`,
		`"12345678901234567890e999999999"`, `"` + strings.Repeat("7", 1000) + `Mi"`,
	} {
		request := requestFor(t, "/Pod", "", "")
		request.Object.Raw = []byte(`{"spec":{"overhead":{"cpu":` + quantity + `}}}`)
		if _, err := newReviewer().Review(request); err == nil {
			t.Errorf("%.40s was worked out", quantity)
		}
	}
}

func TestTextThatLooksLikeAVastQuantityIsKept(t *testing.T) {
	digits := strings.Repeat("7", 2500)
	for written, want := range map[string]string{
		"app:3e4567890123": "app:3e4567890123", "1E-1000": "1E-1000", digits: digits,
		`2\u003e12345`: "2>12345", `\ue0001234`: "\ue0001234",
	} {
		w, err := decodeWorkload(metav1.GroupVersionKind{Version: "v1", Kind: "Pod"}, []byte(`{"spec":{"containers":[{"image":"`+written+`"}]}}`))
		if err != nil || w.pod.Spec.Containers[0].Image != want {
			t.Errorf("%.40s: got %v and %v", written, w, err)
		}
	}
}
