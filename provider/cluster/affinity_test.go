package cluster

import (
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/cluster/remoteapi"
)

func TestAntiAffinityCoversThePodsOfAnEarlierReleaseWhileTheyRun(t *testing.T) {
	home := homePod(t, "affinity: {podAntiAffinity: {"+requiredField+": [{topologyKey: zone, labelSelector: {matchLabels: {app: web}}}]}}")
	c := testCluster(t, "")
	older := &v1.Pod{}
	addedTerms := func() []v1.PodAffinityTerm {
		clear(c.pods)
		c.trackLocked("older").advance(podEvent{kind: eventObserved, pod: older})
		wanted := &v1.Pod{Spec: v1.PodSpec{Affinity: remoteAffinity(c.owner, home)}}
		c.avoidUnlabelledPods(wanted, home)
		_, terms := requiredTerms(&wanted.Spec)
		return terms[1:]
	}

	want := parse[v1.PodAffinityTerm](t, "{topologyKey: zone, labelSelector: {matchLabels: {app: web}}, namespaces: ["+c.owner.Namespace("team")+"]}")
	equal(t, []v1.PodAffinityTerm{want}, addedTerms())
	older.Status.Phase = v1.PodSucceeded
	equal(t, nil, addedTerms())
	older.Status.Phase, older.Labels = v1.PodRunning, map[string]string{remoteapi.NamespaceKey: "team"}
	equal(t, nil, addedTerms())
}
