package main

import (
	"context"
	"fmt"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const (
	namespace   = metav1.NamespaceDefault
	jobScript   = `echo "Hello from pod $POD_NAME on node $NODE_NAME."; echo "I am a plain process on $(uname -sm), with UID $(id -u)."`
	clockScript = `trap 'exit 0' TERM; while :; do echo "$POD_NAME says it is $(date +%T)"; sleep 5 & wait; done`
)

func (d *demo) runJob(ctx context.Context) error {
	announce("Running the Job hello")
	job := &batchv1.Job{
		ObjectMeta: metav1.ObjectMeta{Name: "hello"},
		Spec:       batchv1.JobSpec{BackoffLimit: new(int32(0)), Template: template("hello", jobScript, v1.RestartPolicyNever)},
	}
	if _, err := d.cluster.Client.BatchV1().Jobs(namespace).Create(ctx, job, metav1.CreateOptions{}); err != nil {
		return err
	}
	return d.show(ctx, "hello", 1, v1.PodSucceeded)
}

func (d *demo) runDeployment(ctx context.Context) error {
	announce("Running the Deployment clock")
	return d.deploy(ctx, template("clock", clockScript, v1.RestartPolicyAlways))
}

func (d *demo) deploy(ctx context.Context, pod v1.PodTemplateSpec) error {
	const replicas = 2
	app := pod.Labels["app"]
	deployment := &appsv1.Deployment{
		ObjectMeta: metav1.ObjectMeta{Name: app},
		Spec: appsv1.DeploymentSpec{
			Replicas: new(int32(replicas)),
			Selector: &metav1.LabelSelector{MatchLabels: pod.Labels},
			Template: pod,
		},
	}
	if _, err := d.cluster.Client.AppsV1().Deployments(namespace).Create(ctx, deployment, metav1.CreateOptions{}); err != nil {
		return err
	}
	return d.show(ctx, app, replicas, v1.PodRunning)
}

// show waits until an app's pods have reached the phase and written something, and prints it.
func (d *demo) show(ctx context.Context, app string, count int, phase v1.PodPhase) error {
	pods := d.cluster.Client.CoreV1().Pods(namespace)
	return d.await(ctx, func(ctx context.Context) error {
		list, err := pods.List(ctx, metav1.ListOptions{LabelSelector: "app=" + app})
		if err != nil {
			return err
		}
		if len(list.Items) != count {
			return fmt.Errorf("%s has %d of %d pods", app, len(list.Items), count)
		}
		var report strings.Builder
		for _, pod := range list.Items {
			if pod.Status.Phase != phase {
				return fmt.Errorf("pod %s is %s, not %s: %s", pod.Name, pod.Status.Phase, phase, pod.Status.Message)
			}
			output, err := pods.GetLogs(pod.Name, &v1.PodLogOptions{}).DoRaw(ctx)
			if err != nil {
				return err
			}
			if len(output) == 0 {
				return fmt.Errorf("pod %s has written nothing", pod.Name)
			}
			fmt.Fprintf(&report, "The scheduler placed pod %s on node %s. Phase: %s. Output:\n", pod.Name, pod.Spec.NodeName, phase)
			for line := range strings.Lines(string(output)) {
				report.WriteString("    " + line)
			}
		}
		fmt.Print(report.String())
		return nil
	})
}

func template(app, script string, restart v1.RestartPolicy) v1.PodTemplateSpec {
	field := func(name, path string) v1.EnvVar {
		return v1.EnvVar{Name: name, ValueFrom: &v1.EnvVarSource{FieldRef: &v1.ObjectFieldSelector{FieldPath: path}}}
	}
	return v1.PodTemplateSpec{
		ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{"app": app}},
		Spec: v1.PodSpec{
			RestartPolicy: restart,
			Containers: []v1.Container{{
				Name:    app,
				Image:   "none", // To the process provider an image is only a label.
				Command: []string{"/bin/sh", "-c", script},
				Env:     []v1.EnvVar{field("POD_NAME", "metadata.name"), field("NODE_NAME", "spec.nodeName")},
			}},
		},
	}
}
