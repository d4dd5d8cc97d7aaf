//! The driver's socket, which answers both the kubelet's registration and CSI.

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use tokio::net::UnixListener;
use tonic::Status;
use tonic_prost::ProstCodec;

use crate::messages::{NodeInfo, PluginInfo, ProbeAnswer, RegistrationInfo, RegistrationStatus};
use crate::{LocalNode, Publisher};

const DRIVER_NAME: &str = "tierio";
const PAUSE_AFTER_FAILED_ACCEPT: Duration = Duration::from_millis(100);

type Answer = hyper::Response<tonic::body::Body>;

pub struct CsiService {
    pub node: Arc<dyn LocalNode>,
    /// The name by which Kubernetes knows this machine.
    pub node_id: String,
    pub publisher: Publisher,
}

impl CsiService {
    /// Serves until `stop`. The socket is then removed, by which the kubelet sees the driver go.
    pub async fn run(self, socket: &Path, stop: impl Future) -> Result<()> {
        // A driver that was killed has left its socket.
        let _ = std::fs::remove_file(socket);
        let listener = UnixListener::bind(socket)
            .with_context(|| format!("cannot listen at {}", socket.display()))?;
        tracing::info!(?socket, "serving the kubelet");
        tokio::select! {
            () = Arc::new(self).accept(&listener) => {}
            _ = stop => {}
        }
        Ok(std::fs::remove_file(socket)?)
    }

    async fn accept(self: Arc<Self>, listener: &UnixListener) {
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(PAUSE_AFTER_FAILED_ACCEPT).await;
                continue;
            };
            let this = self.clone();
            let answer = hyper::service::service_fn(move |request| {
                let answering = this.clone().answer(request);
                async { Ok::<_, Infallible>(answering.await) }
            });
            let server = http2::Builder::new(TokioExecutor::new());
            tokio::spawn(server.serve_connection(TokioIo::new(stream), answer));
        }
    }

    async fn answer(self: Arc<Self>, request: hyper::Request<Incoming>) -> Answer {
        match request.uri().path() {
            "/pluginregistration.Registration/GetInfo" => self.call(request, Self::register).await,
            "/pluginregistration.Registration/NotifyRegistrationStatus" => {
                self.call(request, Self::note_registration).await
            }
            "/csi.v1.Identity/GetPluginInfo" => self.call(request, Self::describe).await,
            "/csi.v1.Identity/Probe" => self.call(request, Self::probe).await,
            "/csi.v1.Identity/GetPluginCapabilities" | "/csi.v1.Node/NodeGetCapabilities" => {
                self.call(request, |_, ()| Ok(())).await
            }
            "/csi.v1.Node/NodeGetInfo" => {
                self.call(request, |this, ()| Ok(NodeInfo { node_id: this.node_id.clone() })).await
            }
            "/csi.v1.Node/NodePublishVolume" => {
                self.call(request, |this, asked| this.publisher.publish(&asked)).await
            }
            "/csi.v1.Node/NodeUnpublishVolume" => {
                self.call(request, |this, asked| this.publisher.unpublish(&asked)).await
            }
            _ => Status::unimplemented("tierio only publishes volumes").into_http(),
        }
    }

    /// The work goes on to its end if the caller gives up, so that none is left half done.
    async fn call<Asked: Message + Default + 'static, Given: Message + 'static>(
        self: Arc<Self>,
        request: hyper::Request<Incoming>,
        work: fn(&Self, Asked) -> Result<Given, Status>,
    ) -> Answer {
        let method = tower::service_fn(|request: tonic::Request<Asked>| {
            let this = self.clone();
            let working = tokio::task::spawn_blocking(move || work(&this, request.into_inner()));
            async {
                let outcome = working.await.map_err(|error| Status::internal(error.to_string()))?;
                outcome.map(tonic::Response::new)
            }
        });
        tonic::server::Grpc::new(ProstCodec::default()).unary(method, request).await
    }

    fn register(&self, (): ()) -> Result<RegistrationInfo, Status> {
        let (kind, name) = ("CSIPlugin".into(), DRIVER_NAME.into());
        Ok(RegistrationInfo { kind, name, supported_versions: vec!["1.0.0".into()] })
    }

    fn note_registration(&self, status: RegistrationStatus) -> Result<(), Status> {
        match status.is_registered {
            true => tracing::info!("the kubelet has registered the driver"),
            false => tracing::error!(cause = ?status.error, "the kubelet has refused the driver"),
        }
        Ok(())
    }

    fn describe(&self, (): ()) -> Result<PluginInfo, Status> {
        Ok(PluginInfo { name: DRIVER_NAME.into(), version: env!("CARGO_PKG_VERSION").into() })
    }

    fn probe(&self, (): ()) -> Result<ProbeAnswer, Status> {
        Ok(ProbeAnswer { is_ready: Some(self.node.stats().is_ok()) })
    }
}
