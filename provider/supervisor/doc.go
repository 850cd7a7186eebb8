// Package supervisor gives pods the kubelet's behaviour on top of a [Runtime] that only
// starts and stops containers: init containers and sidecars, restart policies and
// back-off, probes, lifecycle hooks, graceful termination, statuses and logs.
//
// A [Supervisor] is a [provider.Provider], so a provider's Open can return one as it is.
// It needs no agent and no API server, though. Any program can call [Open] and
// [Supervisor.Run], hand it pods with [Supervisor.Sync], and receive their statuses
// through [Config.OnStatus].
//
// # Runtimes
//
// A Runtime has five methods. All else is an optional interface, such as [Sandboxer] or
// [Executor]. A pod that needs one which the runtime lacks is refused, with the name of the
// field. Package keeperruntime supplies four of the five methods to a runtime that only
// says which command to launch, and makes its containers outlive the program.
//
// # How a pod is driven
//
// Each pod has a checkpoint on disk and a worker. A change of the pod, a timer, a probe's
// result, the end of an operation or a notice from the runtime makes the worker take a
// step: it inspects the containers that changed, calls plan, which is a pure function of
// the checkpoint, and applies the actions that plan returns. Whatever may be slow runs in
// the background, as an operation whose result changes the checkpoint. An idle pod holds
// no goroutine, and no pod waits for another's step.
//
// # Before the first Sync
//
// From Run on, the pods that an earlier Supervisor left in the state directory are
// supervised, whether or not Sync is called for them. They are probed, evicted and
// suspended, and a termination that had begun goes on. If the runtime is an [EnvRetainer], a
// container that exits is restarted with the image and the environment of its last run.
// Everything else waits for the pod's [provider.Inputs]: volumes, a new sandbox, and a
// container that has never run or whose spec has changed. Probes and restarts begin once
// [provider.Host.Offline] says so or, if that is nil, five seconds after Open.
//
// Retry delays are not a wait.Backoff where plan needs them: they are computed from a
// count of failures, so that plan stays a function of recorded facts.
package supervisor
