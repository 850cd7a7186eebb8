package podspec

import (
	"reflect"

	v1 "k8s.io/api/core/v1"
)

// outcome is what a provider does with a field that a pod sets.
type outcome int

const (
	// refused is the zero value, so that an entry which says nothing accepts nothing.
	refused outcome = iota
	// honoured fields work as under the kubelet.
	honoured
	// notForNodes fields are the control plane's business, or have no effect under the kubelet either.
	notForNodes
	// passedOn fields go to the backend.
	passedOn
	// conditional fields depend on the value, a setting or the host. The provider's own check decides.
	conditional
	// notApplied fields are accepted whole, and the pod's status or an event says that they do not take effect.
	notApplied
	// grouping fields only hold others, which have rows of their own.
	grouping
)

// cell is one provider's entry in a row.
type cell struct {
	outcome outcome
	// note is the reason in a refusal's message. For other outcomes it is Markdown for the docs.
	note string
}

// layer is the lowest part of a node that takes care of a field.
type layer int

const (
	// byAgent fields need nothing from a provider, or are in every pod. All providers accept them.
	byAgent layer = iota
	// bySupervisor fields work with any runtime that can start and stop a container.
	bySupervisor
	// byRuntime fields are refused unless a provider names them.
	byRuntime
	// byOwnName fields are byRuntime ones that the name of a field around them does not cover. Providers
	// that were written before the container provider had them go on refusing them.
	byOwnName
	// byNothing fields are inputs that the agent cannot resolve, so it refuses them for every provider.
	byNothing
)

// row gives the outcomes of some fields, which it names as in JSON:
//
//	a b.c     two fields; b needs a row of its own
//	a{b c}    a field, and two of those inside it
//	a{*}      a field and all inside it, now and later; only for one that is refused, or is the control plane's
//	a!=x      a field for which the value x asks for nothing, as false does for other booleans
type row struct {
	fields                                     string
	layer                                      layer
	container, process, cluster, plugin, slurm cell
}

// section holds the rows for the fields of some API types, wherever in a pod those types occur.
type section struct {
	title string
	types []reflect.Type
	rows  []row
}

func no(reason string) cell    { return cell{refused, reason} }
func yesBut(note string) cell  { return cell{honoured, note} }
func depends(note string) cell { return cell{conditional, note} }

// same is a row in which all providers agree.
func same(fields string, l layer, c cell) row { return row{fields, l, c, c, c, c, c} }

// table says what each provider does with each field of a pod's spec. It decides what Check
// refuses, and docs/providers.md is made from it: after a change, run this package's tests with -update.
func table() []section {
	var (
		yes, passed, group = cell{outcome: honoured}, cell{outcome: passedOn}, cell{outcome: grouping}

		controlPlane = cell{notForNodes, "for the control plane"}
		noEffect     = cell{notForNodes, "no effect"}
		unsupported  = no("not supported")

		// The process provider's.
		alwaysSo     = yesBut("always so")
		hostsDNS     = no("host processes use the host's own names and resolver")
		notConfined  = no("the process provider cannot confine a host process in that way")
		noPrivileges = no("host processes get no privileges but their user's")
		ownUser      = depends("a root agent: if [allowed](configuration.md#the-process-provider); another: only its own")

		// The cluster provider's.
		hostAccess   = depends("with [host access](cluster.md#what-crosses)")
		ifUnconfined = depends("passed on; less confinement needs [host access](cluster.md#what-crosses)")
		ifKept       = depends("passed on; refused if the remote cluster would drop it")
		mirrored     = yesBut("[kept current](cluster.md#volumes)")

		// The plugin provider's.
		byDialect = depends("[by dialect](plugin.md#dialects)")
		sentOnce  = depends("[sent once](plugin.md#files), [by dialect](plugin.md#dialects); Secrets and tokens need [a safe link](plugin.md#security)")

		// The slurm provider's.
		ofTheJob     = depends("the pod's sum becomes the job's resources")
		ownProcesses = no("under Apptainer each container has a process namespace of its own")

		noDRA          = no("dynamic resource allocation is not supported")
		noRemoteDRA    = no("a claim on this cluster's devices means nothing in the remote one")
		noClasses      = no("this node has no runtime classes")
		noDevices      = no("block volumes are not supported")
		onlyRestart    = no("only Restart is supported")
		noDrivers      = no("there are no in-tree volume plugins: use a CSI driver, emptyDir, hostPath, or a claim of a local volume")
		notForProcess  = no("the process provider has only emptyDir, hostPath, configMap, secret, downwardAPI and projected volumes")
		notForCluster  = no("storage does not cross to the remote cluster; only emptyDir, configMap, secret, downwardAPI, projected and image volumes do")
		notForPlugin   = no("a plugin is given only emptyDir, hostPath, configMap, secret, downwardAPI and projected volumes")
		notForSlurm    = no("the slurm provider has only emptyDir, hostPath, configMap, secret, downwardAPI and projected volumes")
		runsOnce       = no("a plugin runs each container once")
		fieldSelectors = "fieldRef{apiVersion fieldPath} resourceFieldRef{containerName resource divisor}"
	)
	return []section{{"The pod", []reflect.Type{reflect.TypeFor[v1.PodSpec]()}, []row{
		same("containers volumes securityContext", byAgent, group),
		{"initContainers", bySupervisor, yes, yes, passed, passed, yes},
		{"ephemeralContainers", bySupervisor, yes, yes, passed, cell{notApplied, "not started; the status says so"},
			yesBut("yes, within the job's resources")},
		{"restartPolicy", byAgent, yes, yes, passed, yesBut("each container [runs once](plugin.md#what-a-plugin-cannot-do)"), yes},
		{"terminationGracePeriodSeconds", byAgent, yes, yes, passed, passed, yesBut("yes; where Slurm itself ends the job, at most the site's `KillWait`")},
		same("activeDeadlineSeconds readinessGates{conditionType} os{name} nodeName nodeSelector serviceAccountName serviceAccount", byAgent, yes),
		{"enableServiceLinks", byAgent, yes, yes, yesBut("only `KUBERNETES_*` is set"), yes, yes},
		{"imagePullSecrets{name}", byRuntime, yes, yesBut("nothing is pulled"), yes, cell{notApplied, "not sent; an event says so"}, yes},
		same("automountServiceAccountToken schedulerName schedulingGates{*} schedulingGroup{*} priority priorityClassName "+
			"preemptionPolicy tolerations{*} evictionResponders{*}", byAgent, controlPlane),
		{"affinity{*} topologySpreadConstraints{*}", byAgent, controlPlane, controlPlane,
			depends("what is required [holds there too, or is refused](cluster.md#placement)"), controlPlane, controlPlane},
		{"resources{requests limits}", byRuntime, yes, yesBut("[yes](process.md#limits)"), ifKept, passed, ofTheJob},
		{"resourceClaims{*} resources.claims{*}", byRuntime, noDRA, noDRA, noRemoteDRA, noDRA, noDRA},
		{"overhead", byAgent, yesBut("in admission, the pod's cgroup and eviction"), yes, yesBut("counted here; the remote class sets its own"), yes, ofTheJob},
		{"runtimeClassName", byRuntime, yesBut("yes, with [a handler](configuration.md#the-container-provider); else the pod waits"), noClasses, passed, byDialect, noClasses},
		{"hostNetwork hostPID hostIPC", byRuntime, yes, alwaysSo, hostAccess, byDialect, depends("only `hostNetwork`")},
		{"shareProcessNamespace", byRuntime, yes, alwaysSo, passed, byDialect, ownProcesses},
		{"hostUsers!=true", byRuntime, yesBut("needs Linux 6.3, and volumes whose file systems have ID-mapped mounts; no `Bidirectional` propagation"), notConfined, ifKept, byDialect, alwaysSo},
		{"hostname subdomain", byRuntime, yes, yesBut("`hostname` sets `HOSTNAME`; the host's own name stays, as with `hostNetwork`"),
			yesBut("[the home names](cluster.md#the-pods-full-name)"), passed, yes},
		{"hostnameOverride", byRuntime, yes, yesBut("sets `HOSTNAME`"), ifKept, passed, yes},
		{"setHostnameAsFQDN", byRuntime, yes, hostsDNS, depends("refused with a `subdomain`"), passed, yes},
		{"dnsPolicy!=ClusterFirst", byRuntime, yes,
			depends("`ClusterFirst` and `Default` give the host's resolver, as with `hostNetwork`; others are refused"), passed, passed,
			depends("`ClusterFirst` and `Default` give the compute node's resolver; `None` works; `ClusterFirstWithHostNet` is refused. With the gateway, on the pod's own network, both `ClusterFirst` kinds also resolve exported Services")},
		{"dnsConfig{nameservers searches options{name value}} hostAliases{ip hostnames}", byRuntime, yes, hostsDNS, passed, byDialect, yes},
	}}, {"Containers of all three kinds", []reflect.Type{reflect.TypeFor[v1.Container](), reflect.TypeFor[v1.EphemeralContainer]()}, []row{
		same("name resources securityContext lifecycle", byAgent, group),
		{"image imagePullPolicy", byAgent, yes, yesBut("nothing is pulled"), passed, passed, yes},
		{"command args", bySupervisor, yes, depends("`command` is required, as there is no entrypoint"), passed, byDialect,
			depends("yes, but `$(VAR)` must not put a Secret's value there")},
		{"workingDir", byRuntime, yes, yes, passed, byDialect, yes},
		{"env{name value valueFrom{" + fieldSelectors + " configMapKeyRef{name key optional} secretKeyRef{name key optional}}} " +
			"envFrom{prefix configMapRef{name optional} secretRef{name optional}}", bySupervisor,
			yesBut("yes, with `valueFrom` and `$(VAR)`"), yesBut("the same"), yesBut("the same"),
			depends("resolved, and sent [by dialect](plugin.md#dialects); `status.podIP` is refused; Secrets need [a safe link](plugin.md#security)"),
			yesBut("as `container`")},
		{"env.valueFrom.fileKeyRef{volumeName path key optional}", byOwnName, yes, yes, ifKept,
			no("variables are resolved before a plugin gets the pod"), no("variables are resolved before the job starts")},
		{"restartPolicy", bySupervisor, yesBut("yes, sidecars too"), yesBut("the same"), ifKept, depends("only `Never`, so no sidecars"),
			yesBut("yes, sidecars too")},
		{"restartPolicyRules{exitCodes{operator values}}", bySupervisor, yes, yes, ifKept, runsOnce, yes},
		{"restartPolicyRules.action!=Restart", byRuntime, onlyRestart, onlyRestart, passed, runsOnce, onlyRestart},
		{"startupProbe readinessProbe livenessProbe lifecycle.postStart lifecycle.preStop", bySupervisor, yes, yes, passed, byDialect, yes},
		{"lifecycle.stopSignal", bySupervisor, depends("yes, if the host has it"), depends("the same"), ifKept, byDialect, depends("yes, if the host has it")},
		{"terminationMessagePath!=/dev/termination-log terminationMessagePolicy!=File", byRuntime, yes, yes, passed, passed, yes},
		{"stdin stdinOnce tty", byRuntime, yes, yes, passed, byDialect, yes},
		{"targetContainerName", byRuntime, yes, alwaysSo, passed, cell{notApplied, "not started"}, ownProcesses},
		{"resources.requests", byAgent, yesBut("yes, with the devices of device plugins"),
			yesBut("[yes](process.md#limits)"), passed, byDialect, ofTheJob},
		{"resources.limits", byRuntime, yes, yesBut("[yes](process.md#limits); CPU limits only with a cgroup"), passed, byDialect,
			depends("the pod's sum becomes the job's resources; a container that outgrows its own memory limit is killed")},
		{"resizePolicy{resourceName restartPolicy}", byAgent, yesBut("yes, and resizing"), yesBut("the same"), passed,
			yesBut("a pod is not resized"), yesBut("a job is not resized")},
		{"resources.claims{*}", byRuntime, noDRA, noDRA, noRemoteDRA, noDRA, noDRA},
		{"ports{name containerPort protocol}", byAgent, yes, yes, passed, passed, yes},
		{"ports.hostPort ports.hostIP", byRuntime, yes, depends("only when equal to `containerPort`"), hostAccess, passed,
			depends("only on the compute node's network, and equal to `containerPort`")},
		{"volumeMounts{name mountPath subPath subPathExpr}", byRuntime,
			yesBut("yes, with `subPath`, `subPathExpr` and a mount inside another; a link in a `subPath` resolves inside the volume"),
			depends("yes; but a `subPath` follows updates, a mount cannot hide files, and containers that share the outer volume must agree on the inner one"),
			passed, byDialect, depends("as `container`, but `subPathExpr` must not hold a Secret's value")},
		{"volumeMounts.readOnly", byRuntime, yes,
			depends("of `emptyDir` and `hostPath` only where pods are confined; not if another mount lets the container write the same files"), passed, passed,
			yes},
		{"volumeMounts.recursiveReadOnly!=Disabled", byRuntime, depends("yes, from Linux 5.12; before that, `Enabled` makes the container wait"),
			yesBut("there are no inner mounts, and the status says `Disabled`"), ifKept, passed, depends("`IfPossible`, for which the status says `Disabled`")},
		{"volumeMounts.mountPropagation!=None", byRuntime, yes, no("host processes have no mounts of their own"), passed, passed,
			no("a job's mounts are its own")},
		{"volumeMounts.bindMountOptions", byRuntime, unsupported, unsupported, ifKept, passed, unsupported},
		{"volumeDevices{name devicePath}", byRuntime, noDevices, noDevices, depends("refused with its volume"), noDevices, noDevices},
	}}, {"Probes and hooks", []reflect.Type{reflect.TypeFor[v1.Probe](), reflect.TypeFor[v1.LifecycleHandler]()}, []row{
		{"exec{command}", byRuntime, yes, yes, passed, byDialect, yes},
		{"httpGet{path port scheme httpHeaders{name value}} tcpSocket{port} grpc{port service} sleep{seconds}", bySupervisor, yes, yes, passed, byDialect,
			yes},
		{"httpGet.host tcpSocket.host", bySupervisor, yes, yes, hostAccess, byDialect, yes},
		{"httpGet.protocol grpc.mode", byRuntime, unsupported, unsupported, ifKept, byDialect, unsupported},
		{"initialDelaySeconds timeoutSeconds periodSeconds successThreshold failureThreshold terminationGracePeriodSeconds",
			bySupervisor, yes, yes, passed, passed, yes},
	}}, {"Security contexts", []reflect.Type{reflect.TypeFor[v1.PodSecurityContext](), reflect.TypeFor[v1.SecurityContext]()}, []row{
		same("capabilities", byAgent, group),
		{"runAsUser runAsGroup fsGroup", byRuntime, yes, ownUser, passed, byDialect,
			yesBut("yes; every file is the container's own, so `fsGroup` changes only modes")},
		{"supplementalGroups", byRuntime, yes, ownUser, passed, byDialect, no("a container in a job has one group, and on a hostPath the user's own")},
		{"runAsNonRoot fsGroupChangePolicy", byRuntime, yes, yes, passed, passed, yes},
		{"supplementalGroupsPolicy", byRuntime, yes, yesBut("there is no image to add groups"), ifKept, passed, yes},
		{"allowPrivilegeEscalation!=true", byRuntime, yes, depends("on Linux only"), passed, passed, yesBut("always as if false")},
		{"privileged", byRuntime, yes, noPrivileges, hostAccess, byDialect, no("a job has no privileges but its user's")},
		{"capabilities.add", byRuntime, depends("those that the agent has"), noPrivileges, ifUnconfined, byDialect,
			depends("only the default ones, which count for the container's own files and processes")},
		{"capabilities.drop", byRuntime, yes, depends("yes, except for root"), passed, byDialect, yes},
		{"readOnlyRootFilesystem", byRuntime, yes, notConfined, passed, byDialect, yes},
		{"procMount!=Default", byRuntime, yes, alwaysSo, hostAccess, passed, no("an unmasked /proc would list the user's keys")},
		{"sysctls{name value}", byRuntime, depends("the safe ones of Kubernetes 1.37, and `VKUBELET_ALLOWED_UNSAFE_SYSCTLS`"),
			no("they would be the host's own"), passed, byDialect, depends("the safe ones of Kubernetes 1.37")},
		{"seccompProfile{type localhostProfile}", byRuntime, depends("yes, if the kernel has seccomp"), depends("only `Unconfined`"), ifUnconfined, byDialect,
			depends("`RuntimeDefault` and `Unconfined`")},
		{"appArmorProfile{type localhostProfile}", byRuntime, depends("[yes](container.md#apparmor), and the deprecated annotation"),
			depends("only `Unconfined`"), ifUnconfined, byDialect, depends("only `Unconfined`")},
		{"seLinuxOptions{user role type level}", byRuntime,
			depends("on a host with SELinux, only the type `spc_t` or on a privileged container; elsewhere they mean nothing, as to the kubelet"),
			depends("refused unless empty"), ifUnconfined, byDialect,
			depends("on a compute node with SELinux, a container starts only with the type `spc_t`; elsewhere they mean nothing")},
		{"seLinuxChangePolicy", byRuntime, noEffect, noEffect, passed, passed, noEffect},
		{"windowsOptions{gmsaCredentialSpecName gmsaCredentialSpec runAsUserName hostProcess}", byRuntime, noEffect, noEffect, ifUnconfined, passed, noEffect},
	}}, {"Volumes", []reflect.Type{reflect.TypeFor[v1.Volume]()}, []row{
		same("name", byAgent, group),
		{"configMap{name items defaultMode optional} secret{secretName items defaultMode optional} downwardAPI{items defaultMode} " +
			"projected{defaultMode sources{configMap{name items optional} secret{name items optional} downwardAPI{items} " +
			"serviceAccountToken{audience expirationSeconds path}}}", byRuntime,
			yesBut("[yes](container.md#volumes)"), depends("[yes](process.md#secrets)"), mirrored, sentOnce, yesBut("yes, in memory")},
		same("projected.sources.clusterTrustBundle{*} projected.sources.podCertificate{*} projected.sources.serviceAccountToken.user "+
			"configMap.defaultUser secret.defaultUser downwardAPI.defaultUser projected.defaultUser", byNothing, unsupported),
		{"emptyDir{sizeLimit}", byRuntime, yes, yes, passed, passed, yes},
		{"emptyDir.medium", byRuntime, depends("yes, except huge pages"), no("the process provider keeps every emptyDir on disk"), passed, passed,
			depends("yes, except huge pages")},
		{"emptyDir.mode", byRuntime, unsupported, unsupported, ifKept, passed, unsupported},
		{"hostPath{path type}", byRuntime, yes, depends("[in the allowed folders](process.md#hostpath)"), hostAccess, byDialect,
			depends("in the allowed folders")},
		{"persistentVolumeClaim{claimName readOnly} ephemeral", byRuntime,
			depends("of `csi`, `local` and `hostPath` volumes; with another, the pod waits and says why"), notForProcess, notForCluster, notForPlugin, notForSlurm},
		{"ephemeral.volumeClaimTemplate{*}", byAgent, controlPlane, notForProcess, notForCluster, notForPlugin, notForSlurm},
		{"image{reference pullPolicy}", byOwnName, yesBut("yes, read-only; a `subPath` must be a folder"), notForProcess, passed, notForPlugin, notForSlurm},
		{"csi{driver readOnly fsType volumeAttributes nodePublishSecretRef{name}}", byOwnName, yes, notForProcess, notForCluster, notForPlugin, notForSlurm},
		{"nfs{*} iscsi{*} fc{*} flexVolume{*} awsElasticBlockStore{*} azureDisk{*} azureFile{*} cephfs{*} cinder{*} flocker{*} " +
			"gcePersistentDisk{*} gitRepo{*} glusterfs{*} photonPersistentDisk{*} portworxVolume{*} quobyte{*} rbd{*} scaleIO{*} " +
			"storageos{*} vsphereVolume{*}", byRuntime, noDrivers, notForProcess, notForCluster, notForPlugin, notForSlurm},
	}}, {"A volume's `items`", []reflect.Type{reflect.TypeFor[v1.KeyToPath](), reflect.TypeFor[v1.DownwardAPIVolumeFile]()}, []row{
		{"key path mode " + fieldSelectors, byRuntime, yes, yes, yes, byDialect, yes},
		same("user", byNothing, unsupported),
	}}}
}
