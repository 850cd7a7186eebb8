package kube

import (
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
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
