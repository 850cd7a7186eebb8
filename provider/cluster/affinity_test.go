package cluster

import (
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

func TestAntiAffinityCoversThePodsOfAnEarlierReleaseWhileTheyRun(t *testing.T) {
	home := homePod(t, "affinity: {podAntiAffinity: {"+requiredField+": [{topologyKey: zone, labelSelector: {matchLabels: {app: web}}}]}}")
	c := &cluster{owner: testOwner(), pods: map[types.UID]*record{}}
	older := &v1.Pod{}
	c.recordOf("older").remote = older
	addedTerms := func() []v1.PodAffinityTerm {
		wanted := &v1.Pod{Spec: v1.PodSpec{Affinity: c.owner.remoteAffinity(home)}}
		(&job{cluster: c, record: record{home: home}}).avoidUnlabelledPods(wanted)
		_, terms := requiredTerms(&wanted.Spec)
		return terms[1:]
	}

	want := parse[v1.PodAffinityTerm](t, "{topologyKey: zone, labelSelector: {matchLabels: {app: web}}, namespaces: ["+c.owner.namespace("team")+"]}")
	equal(t, []v1.PodAffinityTerm{want}, addedTerms())
	older.Status.Phase = v1.PodSucceeded
	equal(t, nil, addedTerms())
	older.Status.Phase, older.Labels = v1.PodRunning, map[string]string{namespaceKey: "team"}
	equal(t, nil, addedTerms())
}
