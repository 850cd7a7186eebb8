package kube

import (
	"net/url"
	"slices"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"
	framework "k8s.io/client-go/tools/cache/testing"
)

func TestInformerReportsTrimmedChangesAndMissedDeletions(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source := framework.NewFakeControllerSource()
		// Shutdown keeps the source locked, so the informer must stop first. Cleanups run after the context ends.
		var running sync.WaitGroup
		t.Cleanup(source.Shutdown)
		t.Cleanup(running.Wait)
		pod := func(node string) *v1.Pod {
			return &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "web"}, Spec: v1.PodSpec{NodeName: node}}
		}
		trim := func(pod *v1.Pod) *metav1.ObjectMeta {
			return &metav1.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name, GenerateName: pod.Spec.NodeName}
		}
		nodeOf := func(kept *metav1.ObjectMeta) string {
			if kept == nil {
				return "nil"
			}
			return kept.GenerateName
		}
		changes := make(chan string, 10)
		informer := NewInformer(source, &v1.Pod{}, trim, func(before, after *metav1.ObjectMeta) { changes <- nodeOf(before) + ">" + nodeOf(after) })
		source.Add(pod("a"))
		if informer.HasSynced() {
			t.Error("it has synced before it runs")
		}
		running.Go(func() { informer.RunWithContext(t.Context()) })
		synctest.Wait()
		source.Modify(pod("b"))
		synctest.Wait()
		if kept, _ := informer.Get("ns", "web"); !informer.HasSynced() || nodeOf(kept) != "b" || len(informer.List()) != 1 {
			t.Errorf("the cache holds %v", informer.List())
		}

		source.DeleteDropWatch(pod("b"))
		source.ResetWatch()
		time.Sleep(time.Minute) // for the relist, on the fake clock
		if got, want := []string{<-changes, <-changes, <-changes}, []string{"nil>a", "a>b", "b>nil"}; !slices.Equal(got, want) {
			t.Errorf("got %v, want %v", got, want)
		}
	})
}

func TestInformerCatchesUpSoonAfterALongOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client := fake.NewSimpleClientset()
		returns := time.Now().Add(10 * time.Minute)
		client.PrependReactor("list", "*", func(clienttesting.Action) (bool, runtime.Object, error) {
			return time.Now().Before(returns), nil, &url.Error{Err: syscall.ECONNREFUSED}
		})
		// Each informer's back-off has its own jitter.
		var informers []*Informer[v1.Pod]
		for range 10 {
			whole := func(pod *v1.Pod) *v1.Pod { return pod }
			informer := NewInformer(ListWatch(client, client.CoreV1().Pods(""), ""), &v1.Pod{}, whole, func(_, _ *v1.Pod) {})
			informers = append(informers, informer)
			go informer.RunWithContext(t.Context())
		}
		time.Sleep(time.Until(returns) + 2*redialPeriod)
		if slices.ContainsFunc(informers, func(i *Informer[v1.Pod]) bool { return !i.HasSynced() }) {
			t.Error("an informer has not synced in time")
		}
	})
}

func TestInformerFollowsAServerThatWasRestored(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client := fake.NewSimpleClientset(&v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "lost"}})
		first := watch.NewFake()
		returns := time.Now().Add(2 * time.Minute)
		// No watch tells of what a restore has undone.
		client.PrependWatchReactor("*", func(clienttesting.Action) (bool, watch.Interface, error) {
			switch {
			case !first.IsStopped():
				return true, first, nil
			case time.Now().Before(returns):
				return true, nil, &url.Error{Err: syscall.ECONNREFUSED}
			}
			return true, watch.NewFake(), nil
		})
		whole := func(pod *v1.Pod) *v1.Pod { return pod }
		informer := NewInformer(ListWatch(client, client.CoreV1().Pods(""), ""), &v1.Pod{}, whole, func(_, _ *v1.Pod) {})
		go informer.RunWithContext(t.Context())
		time.Sleep(time.Minute)
		if err := client.CoreV1().Pods("ns").Delete(t.Context(), "lost", metav1.DeleteOptions{}); err != nil {
			t.Fatal(err)
		}
		first.Stop()
		time.Sleep(time.Hour)
		if left := informer.List(); len(left) > 0 {
			t.Errorf("the cache holds %v", left)
		}
	})
}
