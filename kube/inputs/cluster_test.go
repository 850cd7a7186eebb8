package inputs

import (
	"context"
	"fmt"
	"log/slog"
	"net/url"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"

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

	"github.com/vkubelet/vkubelet/provider"
)

// cluster is a running Resolver over a store that stands in for the API server.
type cluster struct {
	*Resolver
	t      *testing.T
	client *fake.Clientset
	routed atomic.Bool
	// failure, when set, is the answer to every request.
	failure atomic.Pointer[error]
	// afterGet runs once, between a read and its reply.
	afterGet atomic.Pointer[func()]
	// grantSeconds, when set, caps a token's lifetime.
	grantSeconds, tokensIssued atomic.Int64
	changes, openWatches       atomic.Int64
	events                     []provider.Event
}

// inCluster runs test on synctest's clock, which also fails it if a goroutine is left.
func inCluster(t *testing.T, objects []runtime.Object, test func(*testing.T, *cluster)) {
	synctest.Test(t, func(t *testing.T) {
		c := &cluster{t: t, client: fake.NewSimpleClientset(objects...)}
		c.routed.Store(true)
		c.client.PrependReactor("*", "*", c.serve)
		c.client.PrependWatchReactor("configmaps", c.serveWatch)
		c.client.PrependWatchReactor("secrets", c.serveWatch)
		c.Resolver = New(Options{
			Client:            c.client,
			Node:              func(string) *v1.Node { return testNode() },
			APIServer:         &url.URL{Scheme: "https", Host: "api.example:6443"},
			ReachesClusterIPs: c.routed.Load,
			Changed:           func(types.UID) { c.changes.Add(1) },
			Event:             func(event provider.Event) { c.events = append(c.events, event) },
			Log:               slog.New(slog.DiscardHandler),
		})
		ctx, stop := context.WithCancel(t.Context())
		done := make(chan error)
		go func() { done <- c.Run(ctx) }()
		defer func() {
			stop()
			if err := <-done; err != nil {
				t.Error(err)
			}
		}()
		synctest.Wait()
		test(t, c)
	})
}

func (c *cluster) serve(action clienttesting.Action) (bool, runtime.Object, error) {
	if err := c.failure.Load(); err != nil {
		return true, nil, *err
	}
	if create, ok := action.(clienttesting.CreateActionImpl); ok {
		return true, c.issueToken(create), nil
	}
	_, reply, err := clienttesting.ObjectReaction(c.client.Tracker())(action)
	if list, ok := action.(clienttesting.ListActionImpl); ok && err == nil {
		items, _ := meta.ExtractList(reply)
		err = meta.SetList(reply, slices.DeleteFunc(items, func(o runtime.Object) bool { return !selected(list.ListRestrictions.Fields, o) }))
	} else if hook := c.afterGet.Swap(nil); hook != nil {
		(*hook)()
	}
	return true, reply, err
}

// issueToken spells out in the token what it was issued for.
func (c *cluster) issueToken(create clienttesting.CreateActionImpl) runtime.Object {
	reply := create.Object.(*authenticationv1.TokenRequest).DeepCopy()
	spec := &reply.Spec
	if limit := c.grantSeconds.Load(); limit > 0 {
		spec.ExpirationSeconds = &limit
	}
	reply.Status.Token = fmt.Sprintf("#%d %s %s/%s %v %ds", c.tokensIssued.Add(1),
		create.Name, spec.BoundObjectRef.Name, spec.BoundObjectRef.UID, spec.Audiences, *spec.ExpirationSeconds)
	return reply
}

func selected(selector fields.Selector, object runtime.Object) bool {
	return selector.Matches(fields.Set{"metadata.name": object.(metav1.Object).GetName()})
}

// serveWatch ends a watch at its next event while the server fails.
func (c *cluster) serveWatch(action clienttesting.Action) (bool, watch.Interface, error) {
	all, err := c.client.Tracker().Watch(action.GetResource(), action.GetNamespace())
	if err != nil {
		return true, nil, err
	}
	events := make(chan watch.Event, 16)
	stream := watch.NewProxyWatcher(events)
	c.openWatches.Add(1)
	go func() {
		defer c.openWatches.Add(-1)
		defer close(events)
		defer all.Stop()
		for {
			select {
			case <-stream.StopChan():
				return
			case event := <-all.ResultChan():
				if c.failure.Load() != nil {
					return
				}
				if selected(action.(clienttesting.WatchAction).GetWatchRestrictions().Fields, event.Object) {
					events <- event
				}
			}
		}
	}()
	return true, stream, nil
}

// put creates or replaces a Secret.
func (c *cluster) put(s *v1.Secret) {
	secrets := v1.SchemeGroupVersion.WithResource("secrets")
	if c.client.Tracker().Update(secrets, s, s.Namespace) != nil {
		if err := c.client.Tracker().Add(s); err != nil {
			c.t.Error(err)
		}
	}
}

func (c *cluster) remove(name string) {
	if err := c.client.Tracker().Delete(v1.SchemeGroupVersion.WithResource("secrets"), "ns", name); err != nil {
		c.t.Error(err)
	}
}

func (c *cluster) wantWatches(want int64) {
	c.t.Helper()
	synctest.Wait()
	equal(c.t, want, c.openWatches.Load())
}

// wantChange checks whether the pod hears of what do does, by both its version and Changed.
func (c *cluster) wantChange(in provider.Inputs, want bool, do func()) {
	c.t.Helper()
	version, changes := in.FilesVersion(), c.changes.Load()
	do()
	synctest.Wait()
	if bumped, told := in.FilesVersion() != version, c.changes.Load() != changes; bumped != want || told != want {
		c.t.Errorf("version changed: %t, Changed called: %t, want %t", bumped, told, want)
	}
}

// wantFiles compares "path=data" of each file, or the error's text.
func (c *cluster) wantFiles(in provider.Inputs, volume v1.VolumeSource, want ...string) {
	c.t.Helper()
	files, err := in.Files(c.t.Context(), &v1.Volume{Name: "volume", VolumeSource: volume})
	var got []string
	if err != nil {
		got = append(got, err.Error())
	}
	for _, file := range files {
		got = append(got, file.Path+"="+string(file.Data))
	}
	equal(c.t, want, got)
	synctest.Wait()
}

// wantVars compares "name=value" of each variable, or the error's text.
func (c *cluster) wantVars(in provider.Inputs, container v1.Container, want ...string) {
	c.t.Helper()
	env, err := in.Env(c.t.Context(), &container, provider.EnvFacts{PodIPs: []string{"10.1.0.2", "fd01::2"}})
	var got []string
	if err != nil {
		got = append(got, err.Error())
	}
	for _, variable := range env.Vars {
		got = append(got, variable.Name+"="+variable.Value)
	}
	equal(c.t, want, got)
	synctest.Wait()
}

func equal[T any](t *testing.T, want, got T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func testNode() *v1.Node {
	return &v1.Node{Status: v1.NodeStatus{
		Allocatable: v1.ResourceList{"cpu": resource.MustParse("3500m"), "memory": resource.MustParse("8Gi")},
		Addresses: []v1.NodeAddress{
			{Type: v1.NodeExternalIP, Address: "203.0.113.9"},
			{Type: v1.NodeHostName, Address: "node"},
			{Type: v1.NodeInternalIP, Address: "192.0.2.1"},
			{Type: v1.NodeInternalIP, Address: "fd00::1"},
		},
	}}
}

func testPod(name string) *v1.Pod {
	return &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: "ns", Name: name, UID: types.UID(name + "-uid"),
			Labels:      map[string]string{"tier": "web", "app": "shop"},
			Annotations: map[string]string{"example.com/note": "a \"b\"\nc"},
		},
		Spec: v1.PodSpec{NodeName: "node", ServiceAccountName: "robot"},
	}
}

func secret(name, key, value string) *v1.Secret {
	return &v1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: name}, Data: map[string][]byte{key: []byte(value)}}
}

func named(name string) v1.LocalObjectReference { return v1.LocalObjectReference{Name: name} }

func secretVolume(name string, optional bool, items ...v1.KeyToPath) v1.VolumeSource {
	return v1.VolumeSource{Secret: &v1.SecretVolumeSource{SecretName: name, Optional: &optional, Items: items}}
}

func secretVar(name, key string, optional bool) v1.EnvVar {
	return v1.EnvVar{Name: "V", ValueFrom: &v1.EnvVarSource{
		SecretKeyRef: &v1.SecretKeySelector{LocalObjectReference: named(name), Key: key, Optional: &optional},
	}}
}

func withEnv(env ...v1.EnvVar) v1.Container { return v1.Container{Name: "main", Env: env} }

func sampleSources() []runtime.Object {
	return []runtime.Object{
		&v1.ConfigMap{
			ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "settings"},
			Data:       map[string]string{"a": "1", "b": "$(a)"},
			BinaryData: map[string][]byte{"blob": {0, 255}},
		},
		secret("login", "a", "hunter2"),
		secret("nul", "a", "hunter\x002"),
	}
}
