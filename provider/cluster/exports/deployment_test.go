package exports

import (
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/cluster/remoteapi"
)

func TestDefaultImageIsOfTheRelease(t *testing.T) {
	for version, tag := range map[string]string{
		"v1.2.3": "v1.2.3", "1.2.3": "v1.2.3", "v1.2.3-rc.1": "v1.2.3-rc.1",
		"": "latest", "dev": "latest", "v1.2.3-4-gabcdef0": "latest", "v1.2.3-dirty": "latest", "v0.0.0-20260101000000-abcdef012345": "latest",
	} {
		equal(t, repository+":"+tag, DefaultImage(version))
	}
}

func TestRelayRunsOnTheSelectedLinuxNodesAndIsNotOurs(t *testing.T) {
	opts := Options{Owner: testOwner(), Image: "a", NodeSelector: map[string]string{"pool": "gpu", v1.LabelOSStable: "windows"}}
	deployment := relayDeployment(opts)
	equal(t, map[string]string{"pool": "gpu", v1.LabelOSStable: "linux"}, deployment.Spec.Template.Spec.NodeSelector)
	equal(t, false, testOwner().Owns(&deployment.Spec.Template))

	applied := deployment.Annotations[remoteapi.AppliedKey]
	equal(t, applied, relayDeployment(opts).Annotations[remoteapi.AppliedKey])
	opts.Image = "b"
	equal(t, false, applied == relayDeployment(opts).Annotations[remoteapi.AppliedKey])
}

func TestRelayToleratesWhatWaitingPodsDoOnlyIfItMust(t *testing.T) {
	wanted := relayDeployment(Options{Owner: testOwner(), Image: "a"})
	waiting := parse[[]v1.Toleration](t, `[{key: gpu}, {key: gpu}, {key: away, tolerationSeconds: 300}]`)
	pods := parse[[]*v1.Pod](t, `[{status: {conditions: [{type: PodScheduled, reason: Unschedulable}]}}, {status: {conditions: [{type: Ready, status: "True"}]}}]`)
	equal(t, nil, updatedDeployment(wanted, wanted, nil, waiting))
	equal(t, nil, updatedDeployment(wanted, wanted, pods, waiting))
	updated := updatedDeployment(wanted, wanted, pods[:1], waiting)
	equal(t, waiting[:1], updated.Spec.Template.Spec.Tolerations)
	equal(t, nil, updatedDeployment(updated, wanted, pods[:1], waiting))

	updated.Spec.Template.Spec.Containers[0].Resources.Limits = nil
	next := updatedDeployment(updated, relayDeployment(Options{Owner: testOwner(), Image: "b"}), nil, nil).Spec.Template.Spec
	equal(t, "b", next.Containers[0].Image)
	equal(t, nil, next.Containers[0].Resources.Limits)
	equal(t, waiting[:1], next.Tolerations)
}

func TestWhyTheRelayDoesNotServe(t *testing.T) {
	const ready = `status: {conditions: [{type: Ready, status: "True"}]}`
	const unpulled = `{status: {containerStatuses: [{state: {waiting: {reason: ErrImagePull, message: denied}}}]}}`
	for _, test := range []struct{ deployment, pods, want string }{
		{want: "it is starting"},
		{pods: `[{` + ready + `}, ` + unpulled + `]`},
		{pods: `[{metadata: {deletionTimestamp: "2026-01-01T00:00:00Z"}, ` + ready + `}]`, want: "it is starting"},
		{pods: `[` + unpulled + `]`, want: "its image, which VKUBELET_REMOTE_RELAY_IMAGE sets, cannot be pulled: ErrImagePull: denied"},
		{pods: `[{status: {conditions: [{type: PodScheduled, reason: Unschedulable, message: taints}]}}]`, want: "no node takes it: taints"},
		{
			pods: `[{status: {containerStatuses: [{image: old, state: {waiting: {reason: CrashLoopBackOff}}, lastState: {terminated: {exitCode: 2, message: usage}}}]}}]`,
			want: "its image old keeps exiting with code 2. usage",
		},
		{deployment: `{status: {conditions: [{type: ReplicaFailure, status: "True", message: quota}]}}`, want: "its pod cannot be created: quota"},
	} {
		equal(t, test.want, whyNotServing(parse[*appsv1.Deployment](t, test.deployment), parse[[]*v1.Pod](t, test.pods)))
	}
}
