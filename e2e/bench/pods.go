package main

import (
	"context"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const (
	// maxPods is each node's capacity, and about what a /24 holds. vkubelet gets one more, for the pod that pulls the image.
	maxPods = 250
	// inFlight is how many of the benchmark's own requests are under way at once.
	inFlight = 16
)

// startPods spreads new pods evenly over the contender's nodes, with no scheduler.
// It returns their names, and the time from the first request until all are Ready.
func (a *arena) startPods(ctx context.Context, c *contender, count int) ([]string, time.Duration, error) {
	first := a.lastPod
	a.lastPod += count
	names := make([]string, count)
	for i := range names {
		names[i] = fmt.Sprint("pod-", first+i)
	}
	took, err := a.timePods(ctx, names, ready, func(ctx context.Context, i int) error {
		pod := a.pod(names[i], c.nodes[(first+i)%len(c.nodes)])
		// The answer is of no use, so it is not decoded.
		return a.client.CoreV1().RESTClient().Post().Namespace(metav1.NamespaceDefault).Resource("pods").Body(pod).Do(ctx).Error()
	})
	return names, took, err
}

// deletePods returns the time from the first request until all are gone.
func (a *arena) deletePods(ctx context.Context, names []string) (time.Duration, error) {
	return a.timePods(ctx, names, gone, func(ctx context.Context, i int) error {
		return a.client.CoreV1().Pods(metav1.NamespaceDefault).Delete(ctx, names[i], metav1.DeleteOptions{})
	})
}

func (a *arena) timePods(ctx context.Context, names []string, wanted state, request func(context.Context, int) error) (time.Duration, error) {
	ctx, cancel := context.WithTimeout(ctx, a.stepPatience)
	defer cancel()
	began := time.Now()
	if err := inParallel(ctx, len(names), request); err != nil {
		return 0, err
	}
	ended, err := a.podStates.await(ctx, names, wanted)
	return ended.Sub(began), err
}

func inParallel(ctx context.Context, count int, request func(context.Context, int) error) error {
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(inFlight)
	for i := range count {
		group.Go(func() error { return request(groupCtx, i) })
	}
	err := group.Wait()
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

func (a *arena) pod(name, node string) *v1.Pod {
	return &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec: v1.PodSpec{
			NodeName:    node,
			Tolerations: []v1.Toleration{{Operator: v1.TolerationOpExists}},
			Containers: []v1.Container{{
				Name: "app", Image: a.image, ImagePullPolicy: v1.PullIfNotPresent,
				Command: []string{"sh", "-c", "trap 'exit 0' TERM; sleep 1000000 & wait"},
			}},
		},
	}
}

// oneByOne starts and deletes pods singly, and lets each live for a time in between.
func (a *arena) oneByOne(ctx context.Context, c *contender, count int, life time.Duration, into samples) error {
	for range count {
		names, started, err := a.startPods(ctx, c, 1)
		if err != nil {
			return err
		}
		if err := pause(ctx, life); err != nil {
			return err
		}
		deleted, err := a.deletePods(ctx, names)
		if err != nil {
			return err
		}
		into.add(oneReady, milliseconds(started))
		into.add(oneGone, milliseconds(deleted))
	}
	return nil
}

func milliseconds(d time.Duration) float64 { return d.Seconds() * 1000 }
