//! Conversations as text: messages, and the thinking section of a reply.

pub mod message;
pub mod thinking;
