package offline

import (
	"context"
	"fmt"
	"log/slog"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"

	"github.com/vkubelet/vkubelet/agent/config"
	"github.com/vkubelet/vkubelet/kube/inputs"
	"github.com/vkubelet/vkubelet/provider"
)

const password, token = "hunter2-\xff", "the-token"

// rig is a state directory, and a store of objects that stands in for the API server.
type rig struct {
	t      *testing.T
	dir    string
	client *fake.Clientset
	// away fails every new request.
	away, direct atomic.Bool
	syncs        atomic.Int64

	// store is that of the agent which runs now, and stop ends that agent.
	store *Store
	ctx   context.Context
	stop  func()
}

// withRig runs test on synctest's clock, which also fails it if a goroutine is left.
func withRig(t *testing.T, test func(*testing.T, *rig)) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := &rig{t: t, dir: t.TempDir(), client: fake.NewSimpleClientset(clusterObjects()...), stop: func() {}}
		r.client.PrependReactor("*", "*", r.serve)
		r.client.PrependWatchReactor("*", r.serveWatch)
		defer func() { r.stop() }()
		test(t, r)
	})
}

func selected(selector fields.Selector, object runtime.Object) bool {
	return selector.Matches(fields.Set{"metadata.name": object.(metav1.Object).GetName()})
}

func (r *rig) serve(action clienttesting.Action) (bool, runtime.Object, error) {
	if r.away.Load() {
		return true, nil, os.ErrDeadlineExceeded
	}
	if action.GetSubresource() == "token" {
		return true, &authenticationv1.TokenRequest{Status: authenticationv1.TokenRequestStatus{Token: token}}, nil
	}
	_, reply, err := clienttesting.ObjectReaction(r.client.Tracker())(action)
	if list, ok := action.(clienttesting.ListActionImpl); ok && err == nil {
		items, _ := meta.ExtractList(reply)
		err = meta.SetList(reply, slices.DeleteFunc(items, func(o runtime.Object) bool { return !selected(list.ListRestrictions.Fields, o) }))
	}
	return true, reply, err
}

func (r *rig) serveWatch(action clienttesting.Action) (bool, watch.Interface, error) {
	all, err := r.client.Tracker().Watch(action.GetResource(), action.GetNamespace())
	if err != nil {
		return true, nil, err
	}
	selector := action.(clienttesting.WatchAction).GetWatchRestrictions().Fields
	return true, watch.Filter(all, func(event watch.Event) (watch.Event, bool) { return event, selected(selector, event.Object) }), nil
}

// open ends the agent that runs, and opens the store for the next.
func (r *rig) open(policy config.OfflinePods, key string) {
	r.stop()
	synctest.Wait()
	opts := Options{StateDir: r.dir, Pods: policy, Log: slog.New(slog.DiscardHandler)}
	if key != "" {
		opts.Key = []byte(key)
	}
	var err error
	r.store, err = Open(opts)
	r.must(err)
	r.ctx, r.stop = context.WithCancel(r.t.Context())
}

func (r *rig) run() {
	go func(ctx context.Context, store *Store) { _ = store.Run(ctx) }(r.ctx, r.store)
}

func (r *rig) boot(policy config.OfflinePods, key string) {
	r.open(policy, key)
	r.run()
}

// connect returns the inputs of the ordinary controller.
func (r *rig) connect() Inputs {
	resolver := inputs.New(inputs.Options{
		Client:            r.client,
		Node:              func(string) *v1.Node { return testNode() },
		APIServer:         &url.URL{Scheme: "https", Host: "api.example:6443"},
		ReachesClusterIPs: func() bool { return !r.direct.Load() },
		Changed:           func(types.UID) { r.syncs.Add(1) },
		Event:             func(provider.Event) {},
		Log:               slog.New(slog.DiscardHandler),
	})
	recording := r.store.Recording(resolver)
	go func(ctx context.Context) { _ = resolver.Run(ctx) }(r.ctx)
	r.store.SetNode(testNode())
	synctest.Wait()
	return recording
}

// adopt gives the pods to a Sync that reads nothing, and leaves time for their claims to be read.
func (r *rig) adopt(in Inputs, pods ...*v1.Pod) {
	for _, pod := range pods {
		in.For(pod)
	}
	time.Sleep(2 * time.Second)
	synctest.Wait()
}

func (r *rig) offline() Inputs {
	return r.store.Offline(inputs.Options{Node: func(string) *v1.Node { return r.store.Node() }})
}

// resolve lists all that the pod's first container would get.
func (r *rig) resolve(in provider.Inputs, pod *v1.Pod) []string {
	r.t.Helper()
	env, err := in.Env(r.t.Context(), &pod.Spec.Containers[0], provider.EnvFacts{})
	r.must(err)
	got := append(env.Environ(), fmt.Sprint("DNS ", in.ClusterDNS()))
	for _, volume := range pod.Spec.Volumes {
		if volume.PersistentVolumeClaim != nil {
			bound, err := in.Claim(r.t.Context(), &volume)
			r.must(err)
			got = append(got, fmt.Sprint("claim ", bound.Spec.Local.Path, " ", bound.Annotations))
			continue
		}
		files, err := in.Files(r.t.Context(), &volume)
		r.must(err)
		for _, file := range files {
			got = append(got, volume.Name+"/"+file.Path+"="+string(file.Data))
		}
	}
	return got
}

func (r *rig) setLevel(level string) {
	r.must(r.client.Tracker().Update(v1.SchemeGroupVersion.WithResource("configmaps"), settings(level), "ns"))
	synctest.Wait()
}

func (r *rig) wantLevel(want string) {
	r.t.Helper()
	kept, err := r.store.disk.ConfigMap(settingsSource())
	r.must(err)
	equal(r.t, want, kept.Data["level"])
}

func (r *rig) wantHeld(pod *v1.Pod, parts ...string) {
	r.t.Helper()
	why := r.store.WhyHeld(pod)
	if (why == nil) != (len(parts) == 0) || slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(why.Error(), part) }) {
		r.t.Errorf("pod %s is held because %v, want %q", pod.Name, why, parts)
	}
}

// files lists the folder, with the hashes in the names left out.
func (r *rig) files(matching func(path string) bool) (names []string) {
	synctest.Wait()
	paths, err := filepath.Glob(filepath.Join(r.dir, folderName, "*"))
	r.must(err)
	for _, path := range paths {
		name := strings.TrimSuffix(filepath.Base(path), suffix)
		if kind, rest, _ := strings.Cut(name, "-"); len(rest) == 32 {
			name = kind
		}
		if matching == nil || matching(path) {
			names = append(names, name)
		}
	}
	return names
}

func (r *rig) filesHolding(text string) []string {
	return r.files(func(path string) bool {
		data, err := os.ReadFile(path)
		r.must(err)
		return strings.Contains(string(data), text)
	})
}

// writtenBy lists the files that do has written.
func (r *rig) writtenBy(do func()) []string {
	old := time.Unix(1, 0)
	r.files(func(path string) bool { return os.Chtimes(path, old, old) == nil })
	do()
	return r.files(func(path string) bool {
		info, err := os.Stat(path)
		r.must(err)
		return !info.ModTime().Equal(old)
	})
}

func (r *rig) must(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

func equal[T any](t *testing.T, want, got T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func inNamespace(name string) metav1.ObjectMeta {
	return metav1.ObjectMeta{Namespace: "ns", Name: name}
}

func ref(name string) v1.LocalObjectReference { return v1.LocalObjectReference{Name: name} }

func settingsSource() inputs.Source {
	return inputs.Source{Kind: inputs.ConfigMapKind, Namespace: "ns", Name: "settings"}
}

func settings(level string) *v1.ConfigMap {
	return &v1.ConfigMap{ObjectMeta: inNamespace("settings"), Data: map[string]string{"level": level}, BinaryData: map[string][]byte{"blob": {0, 255}}}
}

func service(namespace, name, ip string) *v1.Service {
	return &v1.Service{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name},
		Spec:       v1.ServiceSpec{ClusterIP: ip, ClusterIPs: []string{ip}, Ports: []v1.ServicePort{{Port: 53}}},
	}
}

func clusterObjects() []runtime.Object {
	claim := &v1.PersistentVolumeClaim{ObjectMeta: inNamespace("data")}
	claim.UID = "claim"
	claim.Spec.VolumeName = "disk"
	claim.Status.Phase = v1.ClaimBound
	volume := &v1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: "disk", Annotations: map[string]string{"gid": "7"}}}
	volume.Spec.ClaimRef = &v1.ObjectReference{UID: claim.UID}
	volume.Spec.Local = &v1.LocalVolumeSource{Path: "/mnt/disk"}
	return []runtime.Object{
		settings("first"), claim, volume,
		&v1.Secret{ObjectMeta: inNamespace("login"), Data: map[string][]byte{"password": []byte(password)}},
		&v1.Secret{ObjectMeta: inNamespace("registry")},
		service("default", "kubernetes", "10.96.0.1"), service("kube-system", "kube-dns", "10.96.0.10"),
		service("ns", "db", "10.96.0.7"), service("other", "unrelated", "10.96.0.8"),
	}
}

func testNode() *v1.Node {
	return &v1.Node{ObjectMeta: metav1.ObjectMeta{Name: "node", UID: "node-uid"}, Status: v1.NodeStatus{
		Allocatable: v1.ResourceList{"cpu": resource.MustParse("3")},
		Addresses:   []v1.NodeAddress{{Type: v1.NodeInternalIP, Address: "192.0.2.1"}},
	}}
}

// testPod tolerates everything, and has a variable from the ConfigMap settings.
func testPod(name string) *v1.Pod {
	pod := &v1.Pod{ObjectMeta: inNamespace(name), Spec: v1.PodSpec{
		NodeName:    "node",
		Tolerations: []v1.Toleration{{Operator: v1.TolerationOpExists}},
		Containers: []v1.Container{{Name: "main", Env: []v1.EnvVar{{
			Name: "LEVEL", ValueFrom: &v1.EnvVarSource{ConfigMapKeyRef: &v1.ConfigMapKeySelector{LocalObjectReference: ref("settings"), Key: "level"}},
		}}}},
	}}
	pod.UID = types.UID(name)
	return pod
}

func withVariable(pod *v1.Pod, name string, from v1.EnvVarSource) *v1.Pod {
	main := &pod.Spec.Containers[0]
	main.Env = append(main.Env, v1.EnvVar{Name: name, ValueFrom: &from})
	return pod
}

func withPassword(pod *v1.Pod) *v1.Pod {
	return withVariable(pod, "PASSWORD", v1.EnvVarSource{SecretKeyRef: &v1.SecretKeySelector{LocalObjectReference: ref("login"), Key: "password"}})
}

func withVolume(pod *v1.Pod, name string, source v1.VolumeSource) *v1.Pod {
	pod.Spec.Volumes = append(pod.Spec.Volumes, v1.Volume{Name: name, VolumeSource: source})
	main := &pod.Spec.Containers[0]
	main.VolumeMounts = append(main.VolumeMounts, v1.VolumeMount{Name: name})
	return pod
}

func configMapVolume(name string, optional bool) v1.VolumeSource {
	return v1.VolumeSource{ConfigMap: &v1.ConfigMapVolumeSource{LocalObjectReference: ref(name), Optional: &optional}}
}

// fullPod takes something of every kind from the cluster, but a Secret.
func fullPod(name string) *v1.Pod {
	pod := testPod(name)
	pod.Spec.ImagePullSecrets = []v1.LocalObjectReference{ref("registry")}
	withVariable(pod, "HOST", v1.EnvVarSource{FieldRef: &v1.ObjectFieldSelector{FieldPath: "status.hostIP"}})
	withVariable(pod, "CPUS", v1.EnvVarSource{ResourceFieldRef: &v1.ResourceFieldSelector{Resource: "limits.cpu"}})
	withVolume(pod, "settings", configMapVolume("settings", false))
	withVolume(pod, "extra", configMapVolume("absent", true))
	withVolume(pod, "data", v1.VolumeSource{PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{ClaimName: "data"}})
	return withVolume(pod, "account", v1.VolumeSource{Projected: &v1.ProjectedVolumeSource{
		Sources: []v1.VolumeProjection{{ServiceAccountToken: &v1.ServiceAccountTokenProjection{Path: "token"}}},
	}})
}
