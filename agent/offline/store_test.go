package offline

import (
	"encoding/base64"
	"errors"
	"fmt"
	"net/url"
	"os"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/agent/config"
	"github.com/vkubelet/vkubelet/kube/inputs"
	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
)

const tolerating = config.OfflineTolerating

func TestOfflineInputsAnswerAsTheClusterDid(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		for _, direct := range []bool{false, true} {
			r.boot(tolerating, "")
			online := r.connect()
			in := online.For(fullPod("web"))
			synctest.Wait()
			r.direct.Store(direct)
			want := r.resolve(in, fullPod("web"))
			equal(t, true, slices.Contains(want, "DB_SERVICE_HOST=10.96.0.7") && slices.Contains(want, "DNS [10.96.0.10]"))
			equal(t, direct, slices.Contains(want, "KUBERNETES_SERVICE_HOST=api.example"))
			equal(t, nil, slices.Concat(r.filesHolding(token), r.filesHolding("unrelated")))

			r.boot(tolerating, "")
			pod := r.store.Pods()[0]
			r.wantHeld(pod)
			last := r.offline().For(pod)
			want[len(want)-1] = strings.TrimSuffix(want[len(want)-1], token)
			equal(t, want, r.resolve(last, pod))
			equal(t, true, last.LastKnown() && !in.LastKnown() && last.FilesVersion() != in.FilesVersion())
			equal(t, nil, last.PullSecrets(t.Context()))
			equal(t, 1, len(r.offline().Services()))
		}
	})
}

func TestPodThatReadsNothingIsKeptUpToDate(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.boot(tolerating, "")
		online, pod := r.connect(), fullPod("adopted")
		r.adopt(online, pod)
		r.wantHeld(pod)

		equal(t, []string{"configmap"}, r.writtenBy(func() { r.setLevel("second") }))
		r.wantLevel("second")
		equal(t, 0, r.syncs.Load())
		equal(t, []string{"services-ns"}, r.writtenBy(func() { r.must(r.client.Tracker().Add(service("ns", "cache", "10.96.0.9"))) }))

		r.client.ClearActions()
		equal(t, nil, r.writtenBy(func() {
			pod, node := fullPod("adopted"), testNode()
			pod.ResourceVersion = "2"
			pod.Status = v1.PodStatus{Phase: v1.PodRunning, Conditions: []v1.PodCondition{{Type: v1.PodReady}}}
			node.Status.Conditions = []v1.NodeCondition{{Type: v1.NodeReady}}
			node.Spec.Taints = []v1.Taint{{Key: v1.TaintNodeNotReady, Effect: v1.TaintEffectNoExecute}}
			r.store.SetNode(node)
			r.adopt(online, pod)
			time.Sleep(time.Minute)
		}))
		equal(t, 0, len(r.client.Actions()))

		pod = fullPod("adopted")
		pod.Labels = map[string]string{"tier": "web"}
		equal(t, []string{"pod-adopted"}, r.writtenBy(func() { online.For(pod) }))
	})
}

func TestClaimThatThePodHasReadIsNotReadAgain(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.boot(tolerating, "")
		online, pod := r.connect(), fullPod("web")
		r.resolve(online.For(pod), pod)
		synctest.Wait()
		r.client.ClearActions()
		r.adopt(online, pod)
		equal(t, 0, len(r.client.Actions()))
	})
}

func TestStormIsPacedAndItsLastStateKept(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.boot(tolerating, "")
		online := r.connect()
		r.adopt(online, testPod("a"), testPod("b"))
		writes := 0
		for i := range 60 {
			writes += len(r.writtenBy(func() {
				r.setLevel(fmt.Sprint(i))
				time.Sleep(writeInterval / 20)
			}))
		}
		if writes > writeBurst+3 {
			t.Errorf("60 updates in three intervals caused %d writes", writes)
		}
		time.Sleep(writeInterval)
		synctest.Wait()
		r.wantLevel("59")

		r.setLevel("for a new pod")
		r.wantLevel("59")
		r.resolve(online.For(testPod("c")), testPod("c"))
		r.wantLevel("for a new pod")

		r.setLevel("at the stop")
		r.boot(tolerating, "")
		r.wantLevel("at the stop")
	})
}

func TestObjectsGoWithTheirLastPod(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.boot(tolerating, "")
		online := r.connect()
		r.adopt(online, fullPod("a"), testPod("b"), testPod("c"), testPod("d"))
		online.Release("a")
		r.store.Retain(nil)
		equal(t, []string{"cluster", "configmap", "node", "pod-b", "pod-c", "pod-d", "services-ns", "spare-cluster", "spare-node"}, r.files(nil))

		r.boot(tolerating, "")
		r.store.Retain([]types.UID{"c", "d"})
		r.offline().Release("c")
		equal(t, []string{"cluster", "configmap", "node", "pod-d", "services-ns", "spare-cluster", "spare-node"}, r.files(nil))

		// A crash has left a temporary file, and has come between the removal of a pod and that of its objects.
		r.must(os.Rename(r.store.disk.path(podFile("d")), r.store.disk.path(".pod-d.json123")))
		r.boot(tolerating, "")
		equal(t, []string{"cluster", "node", "spare-cluster", "spare-node"}, r.files(nil))

		r.boot(config.OfflineNone, "")
		r.adopt(r.connect(), testPod("e"))
		equal(t, nil, r.files(nil))
		r.wantHeld(testPod("e"), "VKUBELET_OFFLINE_PODS is none")
	})
}

func TestTakeOverNeitherLosesNorRewrites(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		pod := withPassword(fullPod("web"))
		r.boot(tolerating, "key")
		r.adopt(r.connect(), pod)
		files := r.files(nil)
		for _, awayAgain := range []bool{false, true} {
			equal(t, nil, r.writtenBy(func() {
				r.boot(tolerating, "key")
				offline := r.offline()
				offline.For(pod)
				online := r.connect()
				r.away.Store(awayAgain)
				r.adopt(online, pod)
				offline.Release(pod.UID)
				r.boot(tolerating, "key")
			}))
			equal(t, files, r.files(nil))
			r.wantHeld(pod)
		}
	})
}

func TestFirstContainerWaitsForTheDiskButNotForEver(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		r.open(tolerating, "")
		online := r.connect()
		startTakes := func(pod *v1.Pod) time.Duration {
			began := time.Now()
			r.resolve(online.For(pod), pod)
			return time.Since(began)
		}
		intolerant := testPod("intolerant")
		intolerant.Spec.Tolerations = nil
		equal(t, 0, startTakes(intolerant))
		equal(t, 0, startTakes(withPassword(testPod("secret"))))
		equal(t, writeTimeout, startTakes(testPod("hung")))
		equal(t, 0, startTakes(testPod("hung")))

		time.AfterFunc(time.Second, r.run)
		equal(t, time.Second, startTakes(testPod("slow")))
		r.wantHeld(testPod("slow"))

		// No file can replace a folder.
		blocked := r.store.disk.path(podFile("full"))
		r.must(os.Mkdir(blocked, 0o700))
		equal(t, 0, startTakes(testPod("full")))
		r.wantHeld(testPod("full"), "its own record")
		r.must(os.Remove(blocked))
		time.Sleep(writeInterval)
		synctest.Wait()
		r.wantHeld(testPod("full"))
	})
}

func TestDamagedFileHoldsOnlyItsPodsAndIsMended(t *testing.T) {
	withRig(t, func(_ *testing.T, r *rig) {
		pod, bystander := fullPod("web"), testPod("bystander")
		bystander.Namespace = "other"
		bystander.Spec.Containers[0].Env = nil
		r.boot(tolerating, "")
		r.adopt(r.connect(), pod, bystander)
		claim := inputs.Source{Kind: inputs.ClaimKind, Namespace: "ns", Name: "data"}
		for name, named := range map[fileName]string{
			podFile("web"):               "its own record",
			sourceFile(settingsSource()): "ConfigMap ns/settings",
			sourceFile(claim):            "PersistentVolumeClaim ns/data",
			servicesFile("ns"):           "Services in namespace ns",
		} {
			for _, content := range []string{"", "{}", `{"services":[null],"binding":{}}`} {
				r.must(os.WriteFile(r.store.disk.path(name), []byte(content), 0o600))
				r.boot(tolerating, "")
				r.wantHeld(pod, named, string(name)+" is damaged")
				r.wantHeld(bystander)
				r.adopt(r.connect(), pod, bystander)
				r.wantHeld(pod)
			}
		}
	})
}

func TestFileThatEveryPodNeedsMayBeDamagedOrLost(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		pod := fullPod("web")
		r.boot(tolerating, "")
		r.adopt(r.connect(), pod)
		want := r.resolve(r.offline().For(pod), pod)
		// Each round relies on the copy that the round before has mended.
		for _, name := range []fileName{clusterFile, "spare-" + clusterFile, nodeFile, "spare-" + nodeFile} {
			for _, damage := range []func(string) error{os.Remove, func(path string) error { return os.Truncate(path, 9) }} {
				r.must(damage(r.store.disk.path(name)))
				r.boot(tolerating, "")
				r.wantHeld(pod)
				equal(t, want, r.resolve(r.offline().For(pod), pod))
				r.adopt(r.connect(), pod)
			}
		}
	})
}

func TestSecretsAreKeptOnlyUnderAKey(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		pod := withPassword(fullPod("web"))
		secretFiles := func() int { return len(r.filesHolding("Secret ns/")) }
		r.boot(tolerating, "")
		r.resolve(r.connect().For(pod), pod)
		equal(t, 0, secretFiles())
		r.wantHeld(pod, "Secret ns/login", "variable PASSWORD", "VKUBELET_OFFLINE_SECRETS=true")

		r.boot(tolerating, "key")
		r.wantHeld(pod, "Secret ns/login", "not on disk")
		r.adopt(r.connect(), pod)
		equal(t, 1, secretFiles())
		equal(t, nil, slices.Concat(r.filesHolding("hunter"), r.filesHolding(base64.StdEncoding.EncodeToString([]byte(password)))))
		inspected, err := Inspect(r.dir, tolerating, true)
		r.must(err)
		equal(t, true, inspected.WhyHeld(pod) == nil)
		inspected, err = Inspect(r.dir, tolerating, false)
		r.must(err)
		equal(t, true, inspected.WhyHeld(pod) != nil && secretFiles() == 1)

		r.boot(tolerating, "another key")
		r.wantHeld(pod, "Secret ns/login", "the key vkubelet.offline-key has changed")
		_, err = r.offline().For(pod).Env(t.Context(), &pod.Spec.Containers[0], provider.EnvFacts{})
		equal(t, true, errors.Is(err, provider.ErrUnread))
		r.adopt(r.connect(), pod)
		r.boot(tolerating, "another key")
		r.wantHeld(pod)
		equal(t, true, slices.Contains(r.resolve(r.offline().For(pod), pod), "PASSWORD="+password))

		// One Secret's file cannot pass for another's.
		login := inputs.Source{Kind: inputs.SecretKind, Namespace: "ns", Name: "login"}
		other := inputs.Source{Kind: inputs.SecretKind, Namespace: "ns", Name: "other"}
		sealed, err := r.store.disk.source(login)
		r.must(err)
		sealed.Source = other.String()
		_, err = r.store.disk.write(sourceFile(other), sealed)
		r.must(err)
		_, err = r.store.disk.Secret(other)
		equal(t, true, errors.Is(err, errWrongKey))

		r.open(tolerating, "")
		equal(t, 0, secretFiles())
	})
}

func TestWhyHeld(t *testing.T) {
	unreachable := func(seconds *int64) v1.Toleration {
		return v1.Toleration{Key: v1.TaintNodeUnreachable, Operator: v1.TolerationOpExists, Effect: v1.TaintEffectNoExecute, TolerationSeconds: seconds}
	}
	everything, drain := v1.Toleration{Operator: v1.TolerationOpExists}, v1.Toleration{Key: "drain", Operator: v1.TolerationOpExists}
	briefDrain := drain
	briefDrain.TolerationSeconds = new(int64(60))
	tolerate := func(tolerations ...v1.Toleration) func(*v1.Pod) {
		return func(pod *v1.Pod) { pod.Spec.Tolerations = tolerations }
	}
	secretVolume := v1.VolumeSource{Secret: &v1.SecretVolumeSource{SecretName: "login"}}
	cases := map[string]struct {
		change func(*v1.Pod)
		want   []string
		// evicted marks the reasons that VKUBELET_OFFLINE_PODS=all lifts.
		evicted bool
	}{
		"for-ever":      {change: tolerate(unreachable(nil), drain)},
		"no-toleration": {change: tolerate(drain), want: []string{"does not tolerate node.kubernetes.io/unreachable:NoExecute", "VKUBELET_OFFLINE_PODS=all"}, evicted: true},
		"limit-first":   {change: tolerate(unreachable(new(int64(300))), everything), want: []string{"for only 300 s"}, evicted: true},
		"limit-second":  {change: tolerate(everything, unreachable(new(int64(300))))},
		"other-taint":   {change: tolerate(unreachable(nil), briefDrain), want: []string{"drain:NoExecute for only 60 s"}, evicted: true},
		"terminating":   {change: func(pod *v1.Pod) { pod.DeletionTimestamp = new(metav1.Now()) }, want: []string{"terminating"}},
		"finished":      {change: func(pod *v1.Pod) { pod.Status.Phase = v1.PodSucceeded }, want: []string{"finished"}},
		"no-configmap":  {change: func(pod *v1.Pod) { withVolume(pod, "v", configMapVolume("absent", false)) }, want: []string{"ConfigMap ns/absent for volume v", "did not exist"}},
		"secret-volume": {change: func(pod *v1.Pod) { withVolume(pod, "v", secretVolume) }, want: []string{"Secret ns/login for volume v"}},
		"debugged": {change: func(pod *v1.Pod) {
			debug := withVolume(withPassword(testPod("debug")), "v", secretVolume)
			pod.Spec.Volumes = debug.Spec.Volumes
			pod.Spec.EphemeralContainers = []v1.EphemeralContainer{{EphemeralContainerCommon: v1.EphemeralContainerCommon(debug.Spec.Containers[0])}}
		}},
	}
	withRig(t, func(t *testing.T, r *rig) {
		r.boot(tolerating, "")
		online, node := r.connect(), testNode()
		node.Spec.Taints = []v1.Taint{
			{Key: "drain", Effect: v1.TaintEffectNoExecute},
			{Key: "full", Effect: v1.TaintEffectNoSchedule},
			{Key: v1.TaintNodeNotReady, Effect: v1.TaintEffectNoExecute},
		}
		r.store.SetNode(node)
		pods := map[string]*v1.Pod{}
		for name, tc := range cases {
			pods[name] = testPod(name)
			tc.change(pods[name])
			r.adopt(online, pods[name])
		}
		for _, policy := range []config.OfflinePods{tolerating, config.OfflineAll} {
			r.boot(policy, "")
			for name, tc := range cases {
				if tc.evicted && policy == config.OfflineAll {
					tc.want = nil
				}
				r.wantHeld(pods[name], tc.want...)
			}
		}
		r.resolve(r.offline().For(pods["debugged"]), pods["debugged"])
		r.wantHeld(testPod("unrecorded"), "its own record", "not on disk")
		equal(t, 0, len(r.filesHolding("Secret ns/")))
	})
}

func TestStaticPodsAreServedButNeverRecorded(t *testing.T) {
	withRig(t, func(t *testing.T, r *rig) {
		pod := testPod(strings.Repeat("a", podspec.StaticUIDLength))
		pod.Annotations = map[string]string{podspec.SourceAnnotation: podspec.SourceFile}
		pod.Spec.Containers[0].Env = []v1.EnvVar{{Name: "A", Value: "1"}}
		r.boot(tolerating, "")
		in := r.offline().For(pod)
		equal(t, []string{"A=1", "DNS []"}, r.resolve(in, pod))
		equal(t, false, in.LastKnown())
		configured := r.store.Offline(inputs.Options{APIServer: &url.URL{Scheme: "https", Host: "given.example"}})
		equal(t, true, slices.Contains(r.resolve(configured.For(pod), pod), "KUBERNETES_SERVICE_HOST=given.example"))

		r.resolve(r.connect().For(pod), pod)
		equal(t, []string{"cluster", "node", "spare-cluster", "spare-node"}, r.files(nil))
		r.wantHeld(pod)
		equal(t, true, slices.Contains(r.resolve(in, pod), "DNS [10.96.0.10]"))
	})
}
