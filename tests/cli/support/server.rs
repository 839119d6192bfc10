//! A stand-in for an OpenEnv server, on a loopback port. The real package is among the peers.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use tungstenite::Message;

#[derive(Default)]
pub struct State {
    /// The most WebSocket sessions. `None` refuses the upgrade.
    pub capacity: Option<usize>,
    /// Over HTTP, one environment serves everyone, as in the first release. Otherwise each request gets a new one.
    pub shares_one: bool,
    pub shared: Mutex<Environment>,
    pub open: AtomicUsize,
    pub resets: AtomicUsize,
    pub steps: AtomicUsize,
    /// After this many steps it drops every connection. 0 is never.
    pub dies_after: AtomicUsize,
}

/// Its reward is `100 * task + 10 * turn + the text's length % 5`.
#[derive(Default)]
pub struct Environment {
    task: u64,
    turn: u64,
}

/// An error's code and HTTP status.
type Reply = Result<Value, (&'static str, u16)>;

impl Environment {
    fn reset(&mut self, state: &State, arguments: &Value) -> Reply {
        let episode_id = format!("{} {}", arguments["task_id"], state.resets.fetch_add(1, SeqCst));
        *self = Self { task: arguments["task_id"].as_u64().filter(|task| *task < 50).unwrap_or(0), turn: 0 };
        let observation =
            json!({"task_id": self.task, "text": format!("Task {}", self.task), "episode_id": episode_id});
        Ok(json!({"observation": observation, "reward": null, "done": false}))
    }

    fn step(&mut self, state: &State, action: &Value) -> Reply {
        let text = action["text"].as_str().ok_or(("VALIDATION_ERROR", 422))?;
        state.steps.fetch_add(1, SeqCst);
        self.task =
            action["episode_id"].as_str().map_or(self.task, |id| id.split(' ').next().unwrap().parse().unwrap());
        self.turn += 1;
        let reward = match text {
            "raise" => return Err(("EXECUTION_ERROR", 500)),
            "null" => Value::Null,
            "true" => json!(true),
            "slow" => {
                std::thread::sleep(std::time::Duration::from_secs(2));
                json!(-1)
            }
            _ => json!(100 * self.task + 10 * self.turn + text.chars().count() as u64 % 5),
        };
        let observation = json!({"task_id": self.task, "heard": text, "error": (text == "complain").then_some("lost")});
        Ok(json!({"observation": observation, "reward": reward, "done": false}))
    }
}

pub struct Server {
    pub url: String,
    pub state: Arc<State>,
}

impl Server {
    pub fn start(state: State) -> Self {
        let (listener, state) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(state));
        let server = Self { url: format!("http://{}", listener.local_addr().unwrap()), state: state.clone() };
        std::thread::spawn(move || {
            for (stream, state) in listener.incoming().flatten().map(|stream| (stream, state.clone())) {
                std::thread::spawn(move || state.serve(stream));
            }
        });
        server
    }
}

impl State {
    fn is_dead(&self) -> bool {
        (1..=self.steps.load(SeqCst)).contains(&self.dies_after.load(SeqCst))
    }

    fn serve(&self, stream: TcpStream) -> Option<()> {
        let mut start = [0; 7];
        stream.peek(&mut start).ok().filter(|_| !self.is_dead())?;
        let Some(capacity) = self.capacity.filter(|_| &start == b"GET /ws") else { return self.answer(stream) };
        let mut socket = tungstenite::accept(stream).ok()?;
        let error = |code: &str| json!({"type": "error", "data": {"code": code, "message": "as it says"}});
        if self.open.fetch_update(SeqCst, SeqCst, |open| (open < capacity).then_some(open + 1)).is_err() {
            socket.send(Message::text(error("CAPACITY_REACHED").to_string())).and(socket.close(None)).ok()?;
            return std::iter::from_fn(|| socket.read().ok()).last().map(drop);
        }
        let mut environment = Environment::default();
        while let Some(Message::Text(text)) = socket.read().ok().filter(|_| !self.is_dead()) {
            let request: Value = serde_json::from_str(&text).unwrap();
            let reply = match request["type"].as_str().unwrap() {
                "reset" => environment.reset(self, &request["data"]),
                "step" => environment.step(self, &request["data"]),
                _ => break,
            };
            let reply = reply.map_or_else(|(code, _)| error(code), |data| json!({"type": "observation", "data": data}));
            socket.send(Message::text(reply.to_string())).ok();
        }
        self.open.fetch_sub(1, SeqCst);
        Some(())
    }

    fn answer(&self, mut stream: TcpStream) -> Option<()> {
        let mut reader = BufReader::new(&stream);
        let head = Vec::from_iter(reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()));
        let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok()).unwrap_or(0);
        let body: Value = serde_json::from_reader(reader.take(length)).unwrap_or_default();
        let (mut shared, mut fresh) = (self.shared.lock().unwrap(), Environment::default());
        let environment = if self.shares_one { &mut *shared } else { &mut fresh };
        let reply = match head.first()?.split(' ').nth(1)? {
            "/health" => Ok(json!({"status": "healthy"})),
            "/schema" if !self.shares_one => Ok(json!({})),
            "/tasks" => Ok(json!({"tasks": [{"n": 1}, {"n": 2}, {"n": 3}], "action_schema": {}})),
            "/bugs/tasks" if head[0].starts_with("GET") => Err(("method not allowed", 405)),
            "/bugs/tasks" => Ok(
                json!({"tasks": Vec::from_iter((0..if body["split"] == "train" { 5 } else { 2 }).map(|n| json!({"n": n})))}),
            ),
            "/whoami" => {
                Ok(json!([{"n": 1, "id": head.iter().find_map(|line| line.strip_prefix("authorization: Bearer "))}]))
            }
            "/reset" => environment.reset(self, &body),
            "/step" => environment.step(self, &body["action"]),
            _ => Err(("not found", 404)),
        };
        let (status, body) =
            reply.map_or_else(|(code, status)| (status, code.to_owned()), |body| (200, body.to_string()));
        write!(stream, "HTTP/1.1 {status} -\r\ncontent-length: {}\r\nconnection: close\r\n\r\n{body}", body.len()).ok()
    }
}
